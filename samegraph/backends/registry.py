"""Every backend by name: samegraph's own, and those that other packages offer."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points

from samegraph.backends.catalogue import BACKENDS, REFERENCE
from samegraph.backends.definition import Backend
from samegraph.backends.releases import backend_at, split_release
from samegraph.environments.recipes import Framework
from samegraph.errors import UsageError, summary

_GROUP = "samegraph.backends"
_NAME = re.compile(r"[a-z0-9][\w.-]*(\+[\w.-]+)?", re.A)


def backend_names() -> list[str]:
    """This imports no other package."""
    return [*BACKENDS, *_offers()]


def find_backend(name: str) -> Backend:
    """Raises `UsageError` for another package's that is broken, or a release that cannot be."""
    name, version = split_release(name)
    if version is not None:
        return backend_at(name, find_backend(name), version)
    if name in BACKENDS:
        return BACKENDS[name]
    offer, *rivals = _offers()[name]
    if rivals:
        raise UsageError(f"the backend {name} is both {offer.value} and {rivals[0].value}")
    try:
        backend = offer.load()
    except (Exception, SystemExit) as error:
        problem = summary(error)
    else:
        if isinstance(backend, Backend):
            return backend
        problem = "it was not made by samegraph.extending.backend"
    raise UsageError(f"the backend {name}, from {offer.value}, is broken: {problem}")


def working_backends() -> Iterator[tuple[str, Backend]]:
    """A broken package must not stop runs that do not name it."""
    for name in backend_names():
        with suppress(UsageError):
            yield name, find_backend(name)


def broken_backends() -> Iterator[str]:
    """What is wrong with each entry point that cannot be used."""
    for offer in entry_points(group=_GROUP):
        if not _is_free(offer.name.lower()):
            yield f"{offer.value} cannot be a backend: the name {offer.name!r} is taken or invalid"
    for name in _offers():
        try:
            find_backend(name)
        except UsageError as error:
            yield str(error)


def known_frameworks() -> dict[str, Framework]:
    runners = (engine for _, backend in working_backends() for engine in backend.runners.values())
    return {each.name: each for each in (*(engine.framework for engine in runners), REFERENCE)}


def _offers() -> dict[str, list[EntryPoint]]:
    offers: dict[str, list[EntryPoint]] = {}
    for offer in sorted(entry_points(group=_GROUP), key=lambda each: each.name):
        if _is_free(name := offer.name.lower()):
            offers.setdefault(name, []).append(offer)
    return offers


def _is_free(name: str) -> bool:
    return name not in (*BACKENDS, "all", "installed") and bool(_NAME.fullmatch(name))
