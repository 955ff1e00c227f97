"""The backends that a user has named, at which releases and in which Pythons."""

import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from samegraph.backends.catalogue import ALL
from samegraph.backends.registry import backend_names, find_backend, known_frameworks
from samegraph.backends.releases import check_published, framework_at, split_release, with_release
from samegraph.config.flag_values import listed
from samegraph.environments.cached import Environment
from samegraph.errors import NotInstalled, UsageError
from samegraph.files.cache import expanded
from samegraph.names import choose
from samegraph.run_config import BackendSpec

_OLDEST_PYTHON, _OLDEST_FOR_A_GUEST = 11, 6


def choose_backends(typed: tuple[str, ...], installed: Iterable[str] = ()) -> list[BackendSpec]:
    """A backend named twice runs twice. `all` and `installed` add those that are not named."""
    words = listed(typed)
    if not words:
        raise UsageError("--backends names no backend")
    names = [_backend_name(word) for word in words]
    groups = {"all": ALL, "installed": installed}
    backends, seen = [], Counter[str]()
    for word in names:
        sessions = [word]
        if word in groups:
            sessions = [name for name in groups[word] if name not in names and not seen[name]]
        for name in sessions:
            seen[name] += 1
            label = name if seen[name] == 1 else f"{name}#{seen[name]}"
            backends.append(BackendSpec(name, label, find_backend(name), named=word not in groups))
    if not backends:
        raise UsageError("--backends installed: none is, for this device; `install` adds some")
    return backends


def _backend_name(typed: str) -> str:
    name, version = split_release(typed)
    known = backend_names() + (["all", "installed"] if version is None else [])
    return with_release(choose("backend", name, known), version)


def with_xla(backends: list[BackendSpec]) -> list[BackendSpec]:
    plain, compiled = "tensorflow", "tensorflow+xla"
    if not any(split_release(backend.name)[0] in (plain, compiled) for backend in backends):
        raise UsageError("--xla is for tensorflow, which is not among the --backends")
    names, changed = {backend.name for backend in backends}, []
    for x in backends:
        if split_release(x.name)[0] != plain:
            changed.append(x)
        elif (name := f"{x.name}+xla") not in names:
            changed.append(
                BackendSpec(name, x.label.replace(x.name, name), find_backend(name), x.named)
            )
    return changed


def check_releases(backends: list[BackendSpec], device: str, pythons: dict[str, str]) -> None:
    """Refuse a version that does not exist, before minutes go into installing the others."""
    used = {x.framework.name: x.framework for c in backends for x in c.definition.runners.values()}
    for name, framework in used.items():
        recipe = framework.recipes.get(device)
        is_wanted = framework.release and name not in pythons
        if is_wanted and recipe and not Environment(recipe).is_ready():
            with suppress(NotInstalled):  # that there is no uv is its row's to say
                check_published(framework, recipe)


def given_pythons(typed: tuple[str, ...]) -> dict[str, str]:
    pythons = {}
    for item in typed:
        name, _, path = item.partition("=")
        if not path:
            raise UsageError(f"--python takes NAME=PATH, not {item!r}")
        known, (name, version) = known_frameworks(), split_release(name)
        name = choose("framework", name, known)
        framework = known[name] if version is None else framework_at(name, version)
        found = shutil.which(expanded(path))
        if found is None:
            raise UsageError(f"--python {framework.name}: {path} is not an executable file")
        oldest = _OLDEST_FOR_A_GUEST if framework.has_legacy_python else _OLDEST_PYTHON
        if not _is_python_from(found, oldest):
            raise UsageError(f"--python {framework.name}: {path} is not Python 3.{oldest} or newer")
        # Not resolved: a virtual environment's Python is a link to one without its packages.
        pythons[framework.name] = str(Path(found).absolute())
    return pythons


def _is_python_from(path: str, minor: int) -> bool:
    probe = [path, "-c", f"import sys; print(sys.version_info >= (3, {minor}))"]
    try:
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"True" in done.stdout
