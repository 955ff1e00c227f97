"""Converts parsed JSON into dataclasses, and checks it against their annotations."""

import json
from dataclasses import is_dataclass
from typing import Any, TypeVar

import msgspec

from samegraph.errors import UsageError

_T = TypeVar("_T")


def decode(kind: type[_T], plain: Any) -> _T:
    """Raises `UsageError` with the path of the first wrong value. Unknown keys are ignored."""
    try:
        json.dumps(plain, allow_nan=False)
    except ValueError:
        raise UsageError("it holds NaN or an infinity") from None
    try:
        return msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("$.", "")) from error


def unknown_keys(plain: Any, decoded: Any) -> list[str]:
    """The keys of the parsed JSON for which `decode` had no field."""
    if is_dataclass(decoded):
        decoded = vars(decoded)
    if isinstance(plain, dict):
        inner = [
            x for key in plain if key in decoded for x in unknown_keys(plain[key], decoded[key])
        ]
        return [key for key in plain if key not in decoded] + inner
    if isinstance(plain, list) and plain and isinstance(plain[0], dict):
        return [key for pair in zip(plain, decoded, strict=True) for key in unknown_keys(*pair)]
    return []
