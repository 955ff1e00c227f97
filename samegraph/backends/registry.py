"""Every backend by name: samegraph's own, and those that other packages offer."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points

from samegraph.backends.catalogue import BACKENDS, REFERENCE, SERIES
from samegraph.backends.definition import Backend, ReleaseSeries
from samegraph.backends.releases import backend_at, only_pinned, split_release
from samegraph.environments.recipes import Framework
from samegraph.errors import UsageError, summary

# The entry-point group in which another package declares its backends.
_GROUP = "samegraph.backends"
_NAME = re.compile(r"[a-z0-9][\w.-]*(\+[\w.-]+)?", re.A)


def backend_names() -> list[str]:
    """The names of all backends. Listing them imports no other package."""
    return [*BACKENDS, *_entry_points()]


def find_backend(name: str) -> Backend:
    """The backend of this name, which may include a release.

    Raises `UsageError` for another package's backend that is broken, or an unsupported release.
    """
    name, version = split_release(name)
    if version is not None:
        return backend_at(name, find_backend(name), version)
    if name in BACKENDS:
        return BACKENDS[name]
    entry, *duplicates = _entry_points()[name]
    if duplicates:
        raise UsageError(f"the backend {name} is both {entry.value} and {duplicates[0].value}")
    try:
        backend = entry.load()
    except (Exception, SystemExit) as error:
        problem = summary(error)
    else:
        if isinstance(backend, Backend):
            return backend
        problem = "it was not made by samegraph.extending.backend"
    raise UsageError(f"the backend {name}, from {entry.value}, is broken: {problem}")


def working_backends() -> Iterator[tuple[str, Backend]]:
    """Each backend that loads, with its name. Broken ones are skipped, so as not to stop a run."""
    for name in backend_names():
        with suppress(UsageError):
            yield name, find_backend(name)


def broken_backends() -> Iterator[str]:
    """What is wrong with each entry point that cannot be used."""
    for entry in entry_points(group=_GROUP):
        if not _is_free(entry.name.lower()):
            yield f"{entry.value} cannot be a backend: the name {entry.name!r} is taken or invalid"
    for name in _entry_points():
        try:
            find_backend(name)
        except UsageError as error:
            yield str(error)


def known_frameworks() -> dict[str, Framework]:
    """The frameworks of all working backends and of the reference, by name."""
    runners = (spec for _, backend in working_backends() for spec in backend.runners.values())
    return {each.name: each for each in (*(spec.framework for spec in runners), REFERENCE)}


def find_series(framework: str) -> ReleaseSeries:
    """The releases of the framework of this name. Raises `UsageError` if it has only its pins."""
    outside = [backend.releases for _, backend in working_backends() if backend.releases]
    for series in (*SERIES.values(), *outside):
        if series.framework.name == framework:
            return series
    raise only_pinned(framework)


def _entry_points() -> dict[str, list[EntryPoint]]:
    by_name: dict[str, list[EntryPoint]] = {}
    for entry in sorted(entry_points(group=_GROUP), key=lambda each: each.name):
        if _is_free(name := entry.name.lower()):
            by_name.setdefault(name, []).append(entry)
    return by_name


def _is_free(name: str) -> bool:
    """Whether another package may use this name. `all` and `installed` are `--backends` values."""
    return name not in (*BACKENDS, "all", "installed") and bool(_NAME.fullmatch(name))
