"""Backends at a release of the user's choice: NAME@VERSION."""

import re
import subprocess
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from samegraph.backends.catalogue import SERIES
from samegraph.backends.definition import Backend, ReleaseSeries
from samegraph.environments.cached import find_uv
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.environments.recipes import ANY_CUDA_13_GPU, CudaSupport, Framework, Recipe
from samegraph.errors import UsageError

_NUMBER = r"(0|[1-9]\d{0,3})"
_VERSION = re.compile(rf"{_NUMBER}(\.{_NUMBER}){{1,2}}", re.A)
# How uv's resolver says that the index lacks a version.
_NO_SUCH_RELEASE = re.compile(r"Because (only|there is no version of|there are no versions of) ")


def split_release(name: str) -> tuple[str, str | None]:
    """Split NAME@VERSION+VARIANT into NAME+VARIANT and VERSION."""
    found = re.fullmatch(r"([^@]*)@([^+]*)(.*)", name, re.S)
    return (found[1] + found[3], found[2]) if found else (name, None)


def with_release(name: str, version: str | None) -> str:
    """Put a version into a backend's name. It is the inverse of `split_release`."""
    framework, plus, variant = name.partition("+")
    return name if version is None else f"{framework}@{version}{plus}{variant}"


def backend_at(name: str, backend: Backend, version: str) -> Backend:
    """The backend at another release of its framework.

    Modes that a separate framework serves, such as ONNX Runtime's training, are left out.
    """
    runners = {
        mode: replace(spec, framework=framework_at(spec.framework.name, version))
        for mode, spec in backend.runners.items()
        if spec.framework.name in SERIES
    }
    if not runners:
        raise _only_pinned(name)
    return replace(backend, runners=runners)


def framework_at(name: str, version: str) -> Framework:
    """The framework with recipes for this release. Raises `UsageError` if it is unsupported."""
    if name not in SERIES:
        raise _only_pinned(name)
    series = SERIES[name]
    title = f"{name}@{version}"
    if not _VERSION.fullmatch(version):
        example = f"{name}@{series.oldest}"
        raise UsageError(f"{title}: a version is two or three numbers, as in {example}")
    if _is_before(version, series.oldest):
        raise UsageError(f"{title} is too old: the oldest that works is {series.oldest}")
    numpy = ("numpy<2",) if _is_before(version, series.numpy_2_from) else ()
    framework = series.framework
    recipes = {
        device: Recipe(
            usual.name.replace(name, title),
            series.packages(device, f"=={version}.*") + numpy,
            _newest_python(series, usual, version),
            cuda=_cuda_support(series, version),
            platforms=usual.platforms,
        )
        for device, usual in framework.recipes.items()
    }
    return replace(
        framework, name=title, recipes=recipes, older_cuda=None, release=version, is_apart=True
    )


def _cuda_support(series: ReleaseSeries, version: str) -> CudaSupport:
    """The CUDA version that the release needs.

    No GPUs are listed for CUDA 12, so the worker's first kernel shows whether a GPU works.
    """
    if series.cuda_13_from and not _is_before(version, series.cuda_13_from):
        return ANY_CUDA_13_GPU
    return CudaSupport(12)


def _newest_python(series: ReleaseSeries, usual: Recipe, version: str) -> int:
    """The newest minor version of Python 3 to install this release for.

    `usual` is the pinned release's recipe. A release older than that gets at most Python 3.12.
    """
    if _is_before(version, series.python_3_12_from):
        return 11
    pinned = usual.title.partition("==")[2]
    is_older = Version(version).release[:2] < Version(pinned).release[:2]
    return 12 if is_older else usual.newest_python


def _is_before(version: str, other: str) -> bool:
    """Whether `version` is older. 0.4 stands for its newest patch, so it is not before 0.4.33."""
    numbers = Version(version).release
    return numbers < Version(other).release[: len(numbers)]


def is_of_release(version: str, release: str) -> bool:
    """Whether a framework's reported version, such as 2.16.0+cpu, is of a release, such as 2.16."""
    wanted = Version(release).release
    try:
        return Version(version).release[: len(wanted)] == wanted
    except InvalidVersion:
        return False


def check_published(framework: Framework, recipe: Recipe) -> None:
    """Raise `UsageError` if the package index lacks the release.

    An index that cannot be reached is left for the install to report.
    """
    python = ("--python-version", f"3.{recipe.newest_python}", "--no-python-downloads")
    answer = subprocess.run(
        [find_uv(), "pip", "compile", "-", "--no-deps", "--quiet", *python, *uv_flags()],
        env=uv_variables(),
        input=recipe.title,
        capture_output=True,
        text=True,
        cwd="/",
    )
    if answer.returncode and _NO_SUCH_RELEASE.search(answer.stderr):
        name = split_release(framework.name)[0]
        package = re.split(r"[\[=]", recipe.title)[0]
        raise UsageError(
            f"unknown version {framework.name}: the package index has no {package}"
            f" {framework.release}; releases from {SERIES[name].oldest} on work"
        )


def _only_pinned(name: str) -> UsageError:
    others = ", ".join(SERIES)
    return UsageError(f"{name} runs only at its pinned release; @VERSION is for {others}")
