"""Turns what a user typed for one flag into its value, or says what is wrong with it."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from samegraph.errors import UsageError
from samegraph.names import choose

Check = Callable[[str, Any], Any]
"""Takes a flag and its value, and returns the value normalised, or raises `UsageError`."""
Shapes = dict[str, tuple[int, ...]]
"""Shapes, keyed by the name of an input or of a free dimension. The key is empty if unnamed."""
_SIZES = r"[1-9]\d{0,18}([xX][1-9]\d{0,18})*"


def whole_number(least: int, most: int) -> Check:
    """A check that a value lies in this range, ends included."""

    def check(flag: str, value: int) -> int:
        if not least <= value <= most:
            raise UsageError(f"{flag} must be a whole number from {least} to {most}, not {value!r}")
        return value

    return check


def positive(most: float) -> Check:
    """A check that a value is above zero, and at most `most`."""

    def check(flag: str, value: float) -> float:
        if not 0 < value <= most:
            raise UsageError(f"{flag} must be above 0 and at most {most:,.0f}, not {value}")
        return float(value)

    return check


def one_of(what: str, names: Iterable[str]) -> Check:
    """A check that a value is one of these names, in any case and with hyphens or underscores."""
    separator = "_" if any("_" in name for name in names) else "-"
    return lambda _, typed: choose(what, re.sub("[-_]", separator, typed), names)


valid_size = whole_number(1, 2**24)


def listed(typed: Iterable[str]) -> list[str]:
    """Split each item at its commas, and return the words that are not empty."""
    return [word.strip() for item in typed for word in item.split(",") if word.strip()]


def given_shapes(typed: tuple[str, ...]) -> list[Shapes]:
    """Parse `--shape` into one set of shapes for each position in its lists.

    The lists are zipped, not multiplied: the shapes of a model's inputs change together.
    """
    lists: dict[str, list[tuple[int, ...]]] = {}
    for item in typed:
        name, _, sizes = item.rpartition("=")
        words = listed([sizes])
        if not words or not all(re.fullmatch(_SIZES, word, re.A) for word in words):
            raise UsageError(f"--shape takes NAME=1x128, with sizes above zero, not {item!r}")
        if name in lists:
            raise UsageError(f"--shape gives {name or 'the input'} twice")
        lists[name] = [tuple(map(int, re.split("[xX]", word))) for word in words]
    count = max(map(len, lists.values()), default=1)
    if any(len(shapes) not in (1, count) for shapes in lists.values()):
        raise UsageError("--shape: its lists are paired by position, so they must be equally long")
    return [{name: x[index % len(x)] for name, x in lists.items()} for index in range(count)]


def given_values(typed: tuple[str, ...]) -> dict[str, list[float]]:
    """The numbers of `--input NAME=VALUE[,VALUE]`, by name."""
    values: dict[str, list[float]] = {}
    for item in typed:
        name, _, text = item.rpartition("=")
        words = listed([text.strip().strip("[]").lower()])
        try:
            numbers = [float({"true": "1", "false": "0"}.get(word, word)) for word in words]
        except ValueError:
            numbers = []
        if not (name and numbers and all(map(math.isfinite, numbers))):
            hint = "; --inputs takes a file" if not name else ""
            raise UsageError(f"--input takes NAME=16000 or NAME=0.5,1, not {item!r}{hint}")
        if name.strip() in values:
            raise UsageError(f"--input gives {name} twice")
        values[name.strip()] = numbers
    return values


def given_size(typed: str | None) -> tuple[int, ...]:
    """Parse `--input-size`, such as 64 or 1x64x64. The result is empty if it was not given."""
    if typed is None:
        return ()
    if not re.fullmatch(_SIZES, typed.strip(), re.A):
        raise UsageError(f"--input-size takes 64, 64x48 or 1x64x64, not {typed!r}")
    size = tuple(map(int, re.split("[xX]", typed.strip())))
    valid_size("--input-size", max(size))
    return size


def given_percent(flag: str, typed: str) -> float:
    """Parse a percentage such as 5% or 5 into a share, 0.05."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d*)?|\.\d+) *(%?)", typed.strip(), re.A)
    if not found:
        raise UsageError(f"{flag} takes a percentage such as 10%, not {typed!r}")
    if 0 < (number := float(found[1])) < 1 and not found[2]:
        raise UsageError(f"{flag} {typed} is unclear: write {100 * number:g}% or {number:g}%")
    return number / 100


def given_bytes(flag: str, typed: str) -> int:
    """Parse a size such as 4GB or 512MiB into bytes."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", typed.strip(), re.I | re.A)
    if not found or not 0 < float(found[1]) < 1e15:
        raise UsageError(f"{flag} takes a size such as 4GB or 512MiB, not {typed!r}")
    unit: int = (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2].lower()))
    return math.ceil(float(found[1]) * unit)
