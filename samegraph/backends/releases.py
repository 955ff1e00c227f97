"""Backends at a release of the user's choice: NAME@VERSION."""

import re
import subprocess
from dataclasses import replace

from samegraph.backends.catalogue import SERIES
from samegraph.backends.definition import Backend, ReleaseSeries
from samegraph.environments.cached import find_uv
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.environments.recipes import ANY_CUDA_13_GPU, CudaSupport, Framework, Recipe
from samegraph.errors import UsageError

_NUMBER = r"(0|[1-9]\d{0,3})"
_VERSION = re.compile(rf"{_NUMBER}(\.{_NUMBER}){{1,2}}", re.A)
_NO_SUCH_RELEASE = re.compile(r"Because (only|there is no version of|there are no versions of) ")


def split_release(name: str) -> tuple[str, str | None]:
    """NAME@VERSION+VARIANT as NAME+VARIANT and VERSION."""
    found = re.fullmatch(r"([^@]*)@([^+]*)(.*)", name, re.S)
    return (found[1] + found[3], found[2]) if found else (name, None)


def with_release(name: str, version: str | None) -> str:
    framework, plus, variant = name.partition("+")
    return name if version is None else f"{framework}@{version}{plus}{variant}"


def backend_at(name: str, backend: Backend, version: str) -> Backend:
    """Without the modes that another framework serves, such as ONNX Runtime's training."""
    runners = {
        mode: replace(engine, framework=framework_at(engine.framework.name, version))
        for mode, engine in backend.runners.items()
        if engine.framework.name in SERIES
    }
    if not runners:
        raise _only_pinned(name)
    return replace(backend, runners=runners)


def framework_at(name: str, version: str) -> Framework:
    if name not in SERIES:
        raise _only_pinned(name)
    series, title = SERIES[name], f"{name}@{version}"
    if not _VERSION.fullmatch(version):
        raise UsageError(
            f"{title}: a version is two or three numbers, as in {name}@{series.oldest}"
        )
    if _is_before(version, series.oldest):
        raise UsageError(f"{title} is too old: the oldest that works is {series.oldest}")
    numpy = ("numpy<2",) if _is_before(version, series.numpy_2_from) else ()
    by_device = {
        device: Recipe(
            usual.name.replace(name, title),
            series.packages(device, f"=={version}.*") + numpy,
            _newest_python(series, usual, version),
            cuda=_cuda_support(series, version),
            platforms=usual.platforms,
        )
        for device, usual in series.framework.recipes.items()
    }
    return replace(
        series.framework,
        name=title,
        recipes=by_device,
        older_cuda=None,
        release=version,
        is_apart=True,
    )


def _cuda_support(series: ReleaseSeries, version: str) -> CudaSupport:
    """Which GPUs a CUDA 12 release has code for is left to its worker's first kernel."""
    if series.cuda_13_from and not _is_before(version, series.cuda_13_from):
        return ANY_CUDA_13_GPU
    return CudaSupport(12)


def _newest_python(series: ReleaseSeries, usual: Recipe, version: str) -> int:
    if _is_before(version, series.python_3_12_from):
        return 11
    pinned = usual.title.partition("==")[2]
    is_older = _numbers(version)[:2] < _numbers(pinned)[:2]
    return 12 if is_older else usual.newest_python


def _is_before(version: str, other: str) -> bool:
    """0.4 stands for its newest patch, and so is not before 0.4.33."""
    return _numbers(version) < _numbers(other)[: len(_numbers(version))]


def is_of_release(version: str, release: str) -> bool:
    return _numbers(version)[: len(_numbers(release))] == _numbers(release)


def check_published(framework: Framework, recipe: Recipe) -> None:
    """An index that cannot be asked is left for the install to explain."""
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
        name, package = split_release(framework.name)[0], re.split(r"[\[=]", recipe.title)[0]
        raise UsageError(
            f"unknown version {framework.name}: the package index has no {package}"
            f" {framework.release}; releases from {SERIES[name].oldest} on work"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _only_pinned(name: str) -> UsageError:
    others = ", ".join(SERIES)
    return UsageError(f"{name} runs only at its pinned release; @VERSION is for {others}")
