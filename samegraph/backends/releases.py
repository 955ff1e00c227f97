"""Backends at a release of the user's choice: NAME@VERSION."""

import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from samegraph.backends.catalogue import SERIES
from samegraph.backends.definition import Backend, ReleaseSeries
from samegraph.enums import Mode
from samegraph.environments.cached import find_uv, installers_failure
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.environments.recipes import ANY_CUDA_13_GPU, CudaSupport, Framework, Recipe
from samegraph.errors import Unavailable, UsageError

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


def series_of(name: str, backend: Backend) -> ReleaseSeries:
    """The releases of a backend's framework. Raises `UsageError` if it has only its pins."""
    if series := backend.releases or SERIES.get(backend.runners[Mode.INFER].framework.name):
        return series
    raise only_pinned(name)


def backend_at(name: str, backend: Backend, version: str) -> Backend:
    """The backend at another release of its framework.

    Modes that a separate framework serves, such as ONNX Runtime's training, are left out.
    """
    series = series_of(name, backend)
    framework = framework_at(series, version)
    runners = {
        mode: replace(spec, framework=framework)
        for mode, spec in backend.runners.items()
        if spec.framework.name == series.framework.name
    }
    return replace(backend, runners=runners)


def framework_at(series: ReleaseSeries, version: str) -> Framework:
    """The framework with recipes for this release. Raises `UsageError` if it is unsupported."""
    name = series.framework.name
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
    return min(12, usual.newest_python) if is_older else usual.newest_python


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


def check_published(series: ReleaseSeries, framework: Framework, recipe: Recipe) -> None:
    """Raise `UsageError` if the package index lacks the release.

    An index that cannot be reached is left for the install to report.
    """
    with suppress(Unavailable):
        if _newest_published(recipe.title, recipe.newest_python) is None:
            raise UsageError(
                f"unknown version {framework.name}: the package index has no {recipe.package}"
                f" {framework.release}; releases from {series.oldest} on work"
            )


def published_releases(series: ReleaseSeries, device: str, first: str, last: str) -> list[str]:
    """The releases from `first` to `last` that the package index has, the oldest first.

    1.2 as `last` includes its patches. Raises `Unavailable` if the index cannot be read.
    """
    recipe = framework_at(series, first).recipes[device]
    package = recipe.package
    *major, minor = Version(last).release
    below = ".".join(map(str, [*major, minor + 1]))
    # Every release installs on the Python of the oldest one, or of the one that runs samegraph.
    python = min(recipe.newest_python, sys.version_info.minor)
    oldest = max(Version(first), Version(series.oldest))
    found = []
    while Version(below) > oldest and (version := _newest_published(f"{package}<{below}", python)):
        below = version
        if _VERSION.fullmatch(version) and Version(version) >= oldest:
            found.append(version)
    return found[::-1]


def _newest_published(requirement: str, python: int) -> str | None:
    """The newest version in the package index that meets a requirement on Python 3.`python`."""
    flags = ["--python-version", f"3.{python}", "--no-python-downloads", *uv_flags()]
    answer = subprocess.run(
        [find_uv(), "pip", "compile", "-", "--no-deps", "--no-header", "--quiet", *flags],
        env=uv_variables(),
        input=requirement,
        capture_output=True,
        text=True,
        cwd="/",
    )
    if pin := re.search(r"==([^\s+]+)", answer.stdout):
        return pin[1]
    if _NO_SUCH_RELEASE.search(answer.stderr):
        return None
    cause = installers_failure(answer.returncode, answer.stderr)
    raise Unavailable(f"cannot look up {requirement} in the package index: {cause}")


def only_pinned(name: str) -> UsageError:
    """The error for a version after the name of a backend or framework that takes none."""
    others = ", ".join(SERIES)
    return UsageError(f"{name} runs only at its pinned release; @VERSION is for {others}")
