"""Options that come as Python values, from the API or a study file, rather than as flags."""

import os
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np

from samegraph.errors import UsageError
from samegraph.names import choose

_WORDS = {
    tuple[str, ...]: "text, or a list of it",
    tuple[int, ...]: "a whole number, or a list of them",
    int: "a whole number",
    int | None: "a whole number",
    float: "a number",
    float | None: "a number",
    bool: "true or false",
}


def as_flags(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values as the command line would have parsed them."""
    types, flags = {field.name: field.type for field in fields(kind)}, {}
    for typed, value in given.items():
        name = choose("option", typed.replace("-", "_"), types)
        if name in flags:
            raise UsageError(f"{name} is given twice")
        flags[name] = _as_flag(name, types[name], value)
    return flags


def _as_flag(name: str, wanted: Any, given: Any) -> Any:
    value = given
    if isinstance(value, Mapping) and name in ("python", "shape"):
        value = [f"{key}={_spelt(item)}" for key, item in value.items()]
    if isinstance(value, Mapping) and name == "input":
        value = [f"{key}={','.join(map(str, np.ravel(item)))}" for key, item in value.items()]
    if name == "input_size" and value is not None:
        value = _spelt(value)
    if wanted in (tuple[str, ...], tuple[int, ...]):
        if wanted == tuple[int, ...] and isinstance(value, str):
            value = [int(x) if x.strip().isdecimal() else x for x in value.split(",")]
        is_many = isinstance(value, list | tuple | range)
        items = tuple(map(_plain, value if is_many else [value]))
        if value is None and wanted == tuple[int, ...]:
            return ()
        if items and all(type(item) is wanted.__args__[0] for item in items):
            return items
        if not items and name in ("python", "shape", "input"):
            return ()
    else:
        value = _plain(value)
        if type(value) is int and isinstance(0.0, wanted):
            value = float(value)
        if isinstance(value, wanted) and isinstance(value, bool) == (wanted is bool):
            return value
    raise UsageError(f"{name} takes {_WORDS.get(wanted, 'text')}, not {given!r}")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


def _spelt(value: Any) -> str:
    """A list of numbers is one shape, and a list of anything else is a sweep."""
    if not isinstance(value, list | tuple):
        return str(value)
    is_shape = all(isinstance(item, Integral) for item in value)
    return ("x" if is_shape else ",").join(map(_spelt, value))
