"""The backends that a user has named, with their releases, options and Pythons."""

import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from samegraph.backends.catalogue import ALL
from samegraph.backends.engine_options import parse_options, with_options
from samegraph.backends.registry import backend_names, find_backend, find_series, known_frameworks
from samegraph.backends.releases import check_published, framework_at, split_release, with_release
from samegraph.config.flag_values import listed
from samegraph.environments.cached import Environment
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.names import choose
from samegraph.run_config import BackendSpec, RunConfig

# Minor versions of Python 3. A legacy Python belongs to an old framework and is too old for a
# worker, so the framework runs in a subprocess of the worker.
_OLDEST_PYTHON, _OLDEST_LEGACY_PYTHON = 11, 6
_GROUPS = ("all", "installed")
# The commands whose results assume that a call runs one batch.
_ONE_BATCH_PER_CALL = ("latency", "profile", "evaluate", "generate")


def choose_backends(typed: tuple[str, ...], installed: Iterable[str] = ()) -> list[BackendSpec]:
    """Resolve `--backends`. A repeated name runs twice; `all` and `installed` add the rest.

    `installed` holds the names that the word `installed` stands for.
    """
    words = listed(typed)
    if not words:
        raise UsageError("--backends names no backend")
    entries = [_parse_entry(word) for word in words]
    named = [with_options(name, options) for name, options in entries]
    groups = {"all": ALL, "installed": installed}
    backends = []
    seen = Counter[str]()
    for word, options in entries:
        expansion = [word]
        if word in groups:
            expansion = [name for name in groups[word] if name not in named and not seen[name]]
        for name in expansion:
            entry = with_options(name, options)
            seen[entry] += 1
            label = entry if seen[entry] == 1 else f"{entry}#{seen[entry]}"
            definition = find_backend(name).limited_to(options)
            backends.append(BackendSpec(name, label, definition, word not in groups, options))
    if not backends:
        raise UsageError("--backends installed: none is, for this device; `install` adds some")
    return backends


def _parse_entry(typed: str) -> tuple[str, dict[str, str]]:
    """Check NAME[@VERSION][+VARIANT][:OPTION=VALUE]..., and return the name and the options."""
    typed_name, *items = typed.split(":")
    if "=" in typed_name and "==" not in typed_name:
        example = "onnxruntime:optimization=basic:spinning=off"
        raise UsageError(f"{typed!r} is no backend; put a colon before each option: {example}")
    name = _backend_name(typed_name)
    if not items:
        return name, {}
    if name in _GROUPS:
        raise UsageError(f"`{name}` takes no options; give them after the name of one backend")
    return name, parse_options(name, items, find_backend(name).options)


def _backend_name(typed: str) -> str:
    name, version = split_release(typed)
    known = backend_names() + ([*_GROUPS] if version is None else [])
    return with_release(choose("backend", name, known), version)


def with_xla(backends: list[BackendSpec]) -> list[BackendSpec]:
    """Apply `--xla`: replace tensorflow by tensorflow+xla, unless that is there already."""
    plain, compiled = "tensorflow", "tensorflow+xla"
    if not any(split_release(backend.name)[0] in (plain, compiled) for backend in backends):
        raise UsageError("--xla is for tensorflow, which is not among the --backends")
    names = {backend.name for backend in backends}
    changed = []
    for x in backends:
        if split_release(x.name)[0] != plain:
            changed.append(x)
        elif (name := f"{x.name}+xla") not in names:
            label = x.label.replace(x.name, name)
            changed.append(BackendSpec(name, label, find_backend(name), x.named))
    return changed


def check_option_devices(backends: list[BackendSpec], device: str) -> None:
    """Refuse an engine option whose value does not run on this kind of device."""
    for backend in backends:
        for option in backend.definition.options:
            value = backend.given_options.get(option.name)
            allowed = option.values_on(device)
            if value and value not in allowed:
                raise UsageError(
                    f"{backend.name}:{option.name}={value} needs --device {option.only_on[value]};"
                    f" on {device}, choose from {', '.join(allowed)}"
                )


def check_concurrent_options(config: RunConfig) -> None:
    """Refuse an engine option that runs several batches per call, if the run needs just one."""
    if config.command in _ONE_BATCH_PER_CALL:
        conflict = f"the {config.command} command"
    elif config.replication:
        conflict = "replicas"
    else:
        return
    for backend in config.backends:
        for option in backend.definition.options:
            if (value := backend.given_options.get(option.name)) in option.concurrent:
                raise UsageError(
                    f"{backend.name}:{option.name}={value} runs several requests at once and"
                    f" measures only throughput, so it cannot be used with {conflict}"
                )


def check_releases(backends: list[BackendSpec], device: str, pythons: dict[str, str]) -> None:
    """Refuse a version that does not exist, before minutes go into installing the others."""
    used = {x.framework.name: x.framework for c in backends for x in c.definition.runners.values()}
    for name, framework in used.items():
        recipe = framework.recipes.get(device)
        # Look up only a release that the user named and that would have to be installed.
        is_wanted = framework.release and name not in pythons
        if is_wanted and recipe and not Environment(recipe).is_ready():
            check_published(find_series(split_release(name)[0]), framework, recipe)


def given_pythons(typed: tuple[str, ...]) -> dict[str, str]:
    """Check `--python NAME=PATH`, and return each interpreter's path by framework."""
    pythons = {}
    for item in typed:
        name, _, path = item.partition("=")
        if not path:
            raise UsageError(f"--python takes NAME=PATH, not {item!r}")
        name, version = split_release(name)
        known = known_frameworks()
        name = choose("framework", name, known)
        framework = known[name] if version is None else framework_at(find_series(name), version)
        found = shutil.which(expanded(path))
        if found is None:
            raise UsageError(f"--python {framework.name}: {path} is not an executable file")
        oldest = _OLDEST_LEGACY_PYTHON if framework.has_legacy_python else _OLDEST_PYTHON
        if not _is_python_at_least(found, oldest):
            raise UsageError(f"--python {framework.name}: {path} is not Python 3.{oldest} or newer")
        # Keep symlinks: a virtual environment's Python links to one that lacks its packages.
        pythons[framework.name] = str(Path(found).absolute())
    return pythons


def _is_python_at_least(path: str, minor: int) -> bool:
    probe = [path, "-c", f"import sys; print(sys.version_info >= (3, {minor}))"]
    try:
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"True" in done.stdout
