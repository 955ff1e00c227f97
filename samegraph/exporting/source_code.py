"""Helpers for writing Python source. A user's names enter it only as identifiers or literals."""

import inspect
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from samegraph.errors import Unsupported

_Value = TypeVar("_Value")

CHECK_SHAPES = """
def _check_shapes(*inputs):
    for (name, shape), given in zip(INPUT_SHAPES.items(), inputs):
        if tuple(given.shape) != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {tuple(given.shape)}")
"""


def literal(value: Any, special: Callable[[Any], str | None] = lambda _: None) -> str:
    """Write a value as an expression. `special` writes a framework's types, or returns None."""
    if (text := special(value)) is not None:
        return text
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        # JSON's double quotes read better, but only Python's escapes are right for all text.
        return json.dumps(value) if value.isascii() else ascii(value)
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, list):
        return f"[{', '.join(literal(item, special) for item in value)}]"
    if isinstance(value, tuple):
        return tuple_of([literal(item, special) for item in value])
    raise Unsupported(f"a {type(value).__name__} cannot be written as source code")


def tuple_of(expressions: Sequence[str]) -> str:
    """Write a tuple of these expressions."""
    return f"({expressions[0]},)" if len(expressions) == 1 else f"({', '.join(expressions)})"


def dict_definition(name: str, expressions: Mapping[str, str]) -> str:
    """Write an assignment of a dict, with one entry on each line."""
    entries = "".join(f"\n    {literal(key)}: {text}," for key, text in expressions.items())
    return f"{name} = {{{entries}\n}}" if entries else f"{name} = {{}}"


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    """Indent each of the lines."""
    return [f"{'    ' * levels}{line}" for line in lines]


def joined(*definitions: str) -> str:
    """Join a module's top-level definitions, and leave out the empty ones."""
    return "\n\n\n".join(text.strip("\n") for text in definitions if text) + "\n"


def outputs_class(names: Collection[str], annotation: str) -> str:
    """Define the named tuple `Outputs`, if there is more than one output."""
    fields = indented(f"{name}: {annotation}" for name in names)
    return "\n".join(["class Outputs(NamedTuple):", *fields]) if len(names) > 1 else ""


def outputs_value(expressions: Mapping[str, str]) -> str:
    """Write the only output, or else an instance of `Outputs`."""
    if len(expressions) == 1:
        return next(iter(expressions.values()))
    return f"Outputs({', '.join(f'{name}={text}' for name, text in expressions.items())})"


def without_defaults(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the keyword arguments that only repeat the function's defaults."""
    try:
        defaults = {key: x.default for key, x in inspect.signature(function).parameters.items()}
    except ValueError:  # some built-in functions have no signature
        return dict(keywords)

    def is_default(key: str, value: Any) -> bool:
        return key in defaults and type(value) is type(defaults[key]) and value == defaults[key]

    return {key: value for key, value in keywords.items() if not is_default(key, value)}


def variable_names(
    steps: Sequence[tuple[Sequence[_Value], Sequence[_Value]]],
    outputs: Collection[_Value],
    taken: Collection[str],
) -> dict[_Value, str]:
    """Name the values that a sequence of steps computes. Each step is (operands, results).

    The names are x, x1, x2 and so on, except those that are `taken`. A name is used again after its
    value's last use, which also frees that value's memory.
    """
    last_use = {value: index for index, (operands, _) in enumerate(steps) for value in operands}
    names: dict[_Value, str] = {}
    in_use = set(taken)
    for index, (operands, results) in enumerate(steps):
        finished = (x for x in operands if x in names and last_use[x] == index and x not in outputs)
        in_use.difference_update(names[value] for value in finished)
        for value in results:
            candidates = (f"x{number or ''}" for number in itertools.count())
            names[value] = next(name for name in candidates if name not in in_use)
            in_use.add(names[value])
    return names
