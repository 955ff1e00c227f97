"""Plain JSON values into dataclasses, checked against their annotations."""

import difflib
import math
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from samegraph.errors import UsageError

_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def decoded(kind: Any, value: Any, where: str, unknown: list[str]) -> Any:
    """Field names ignore case. Those that are not known are left out, and added to `unknown`."""
    if kind is Any or (type(value) is kind and kind is not float):
        return value
    if kind in _WORDS:
        return _scalar(kind, value, where)
    origin, arguments = _parts(kind)
    if origin is UnionType:
        is_absent = value is None and NoneType in arguments
        return None if is_absent else decoded(arguments[0], value, where, unknown)
    container: type = list if origin is list else dict
    if not isinstance(value, container):
        raise UsageError(f"{where} must be {'a list' if origin is list else 'an object'}")
    return _filled(kind, value, where, unknown)


def _filled(kind: Any, value: Any, where: str, unknown: list[str]) -> Any:
    origin, arguments = _parts(kind)
    if origin is None:
        return _record(kind, value, where, unknown)
    items = value if origin is list else value.values()
    # Nearly all of a file is samples.
    if arguments[-1] is float and set(map(type, items)) <= {float} and math.isfinite(sum(items)):
        return value
    if origin is list:
        return [decoded(arguments[0], x, f"{where}[{n}]", unknown) for n, x in enumerate(value)]
    return {key: decoded(arguments[1], x, f"{where}.{key}", unknown) for key, x in value.items()}


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@cache
def _fields(kind: Any) -> tuple[dict[str, Any], list[str]]:
    assert is_dataclass(kind)
    required = [x.name for x in fields(kind) if x.default is x.default_factory is MISSING]
    return get_type_hints(kind), required


def _scalar(kind: type, value: Any, where: str) -> Any:
    is_number = type(value) in (int, float) and abs(value) < 1e300
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    raise UsageError(f"{where} must be {_WORDS[kind]}, not {str(value)[:40]!r}")


def _record(kind: Any, plain: dict[str, Any], where: str, unknown: list[str]) -> Any:
    types, required = _fields(kind)
    given = {key.lower(): value for key, value in plain.items()}
    strange = [key for key in given if key not in types]
    for name in (name for name in required if name not in given):
        close = difflib.get_close_matches(name, strange, n=1)
        raise UsageError(
            f"{where} lacks the key {name!r}" + "".join(f", but has {x!r}" for x in close)
        )
    unknown += strange
    return kind(
        **{k: decoded(types[k], x, f"{where}.{k}", unknown) for k, x in given.items() if k in types}
    )
