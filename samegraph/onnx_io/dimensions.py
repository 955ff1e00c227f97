"""Sizes for the free dimensions that no option sets, from their names."""

import ast
import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

# The usual size of a dimension, by a pattern for its name.
_USUAL_SIZES = {r"seq|time|token|length": 128, r"height|width|^[hw]$": 224, r"channel": 3}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": lambda x: x // 1,
    "ceil": lambda x: -(-x // 1),
    "ceiling": lambda x: -(-x // 1),
    "max": max,
    "min": min,
}
_LONGEST_EXPRESSION = 200


def size_by_name(dim: str) -> int | None:
    """The usual size of a dimension with this name, if the name says what it is."""
    if dim.endswith("]"):  # the file gave it no name
        return None
    return next((size for words, size in _USUAL_SIZES.items() if re.search(words, dim, re.I)), None)


def as_expression(dim: str, dims: Collection[str]) -> ast.expr | None:
    """Parse a name such as `past_length + 1`, if it is computed from others of the model's `dims`.

    A total length counts as the sum of the past length and the new one.
    """
    lengths = sorted(x for x in dims if x.isidentifier() and re.search("seq|length", x))
    pasts = [x for x in lengths if "past" in x and "total" not in x]
    new = [x for x in lengths if not re.search("past|total|encoder", x)]
    if dim in lengths and "total" in dim and len(pasts) == len(new) == 1:
        dim = f"{pasts[0]} + {new[0]}"
    if dim.isidentifier() or dim.endswith("]") or len(dim) > _LONGEST_EXPRESSION:
        return None
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(dim.strip(), mode="eval").body
        if any(name in dims for name in variables(tree)):
            return tree
    return None


def variables(tree: ast.expr) -> Iterator[str]:
    """The names of the dimensions in an expression."""
    names = (x.id for x in ast.walk(tree) if isinstance(x, ast.Name))
    return (name for name in names if name.lower() not in _FUNCTIONS)


def evaluated(tree: ast.expr, size_of: Callable[[str], int]) -> int | None:
    """An expression's value. None if it is no size, or has more than plain arithmetic."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return size_of(name)
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name.lower()](*map(value, arguments))
        raise KeyError(node)

    with suppress(KeyError, ArithmeticError, TypeError):
        return size if (size := int(value(tree))) > 0 else None
    return None
