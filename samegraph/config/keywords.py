"""Converts options that come as Python values, from the API or a study file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import msgspec
import numpy as np

from samegraph.config.option_groups import OptionGroups, declared_options
from samegraph.errors import UsageError
from samegraph.names import choose

_TYPE_NAMES = {
    tuple[str, ...]: "text, or a list of it",
    tuple[int, ...]: "a whole number, or a list of them",
    int: "a whole number",
    int | None: "a whole number",
    float: "a number",
    float | None: "a number",
    bool: "true or false",
}
# The only options for which an empty list is accepted.
_MAY_BE_EMPTY = ("python", "shape", "input")


def parse_keywords(groups: OptionGroups, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values by option name, in the types that the command line would have given them."""
    declared = declared_options(groups)
    parsed = {}
    for typed, value in given.items():
        name = choose("option", typed.replace("-", "_"), declared)
        if name in parsed:
            raise UsageError(f"{name} is given twice")
        parsed[name] = _converted(name, declared[name].type, value)
    return parsed


def _converted(name: str, wanted: Any, given: Any) -> Any:
    value = _in_flag_syntax(name, given)
    if wanted == tuple[int, ...] and value is None:
        return ()
    if wanted == tuple[int, ...] and isinstance(value, str):
        value = [int(x) if x.strip().isdecimal() else x for x in value.split(",")]
    if wanted in (tuple[str, ...], tuple[int, ...]):
        value = [*map(_builtin, value if isinstance(value, list | tuple | range) else [value])]
    is_empty = isinstance(value, list) and not value
    with suppress(msgspec.ValidationError):
        if not is_empty or name in _MAY_BE_EMPTY:
            return msgspec.convert(value, wanted)
    raise UsageError(f"{name} takes {_TYPE_NAMES.get(wanted, 'text')}, not {given!r}")


def _in_flag_syntax(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and name in ("python", "shape"):
        return [f"{key}={_format_shapes(item)}" for key, item in value.items()]
    if isinstance(value, Mapping) and name == "input":
        return [f"{key}={','.join(map(str, np.ravel(item)))}" for key, item in value.items()]
    if name == "input_size" and value is not None:
        return _format_shapes(value)
    return _builtin(value)


def _builtin(value: Any) -> Any:
    """Turn paths into text, and NumPy's scalars and other numeric types into Python's own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    # Convert float subclasses, such as ruamel.yaml's, which msgspec refuses.
    if isinstance(value, float):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def _format_shapes(value: Any) -> str:
    """Format as for `--shape`. A list of numbers is one shape; any other list is a sweep."""
    if not isinstance(value, list | tuple):
        return str(value)
    is_shape = all(isinstance(item, Integral) for item in value)
    return ("x" if is_shape else ",").join(map(_format_shapes, value))
