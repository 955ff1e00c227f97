"""Converts parsed JSON into dataclasses, and checks it against their annotations."""

import json
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, TypeVar

import msgspec

from samegraph.errors import UsageError

_T = TypeVar("_T")


def decode(kind: type[_T], plain: Any) -> _T:
    """Convert parsed JSON to this type, ignoring unknown keys.

    Raises `UsageError` with the path of the first wrong value.
    """
    try:
        text = json.dumps(plain, allow_nan=False)
    except ValueError:
        raise UsageError("it holds NaN or an infinity") from None
    with suppress(msgspec.ValidationError):
        return msgspec.convert(plain, kind)
    # Retry with whole floats as ints, since another program may have saved 64 as 64.0. msgspec's
    # lax mode would allow that, but also the string "nan".
    try:
        return msgspec.convert(json.loads(text, parse_float=_int_if_whole), kind)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("$.", "")) from error


def _int_if_whole(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def unknown_keys(plain: Any, decoded: Any) -> list[str]:
    """The keys of the parsed JSON for which `decode` had no field."""
    if is_dataclass(decoded):
        decoded = vars(decoded)
    if isinstance(plain, dict):
        known = [key for key in plain if key in decoded]
        inner = [x for key in known for x in unknown_keys(plain[key], decoded[key])]
        return [key for key in plain if key not in decoded] + inner
    if isinstance(plain, list) and plain and isinstance(plain[0], dict):
        return [key for pair in zip(plain, decoded, strict=True) for key in unknown_keys(*pair)]
    return []
