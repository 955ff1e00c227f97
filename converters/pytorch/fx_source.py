"""Prints an FX graph as Python statements.

FX's own printer names private functions, such as `torch._C._nn.linear`, and does not escape names.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from samegraph.errors import Unsupported
from samegraph.exporting.source_code import literal, variable_names, without_defaults

_NAMESPACES = {"F": functional, "torch": torch, "torch.fft": torch.fft}
_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.matmul: "@",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.eq: "==",
    operator.ne: "!=",
}
_PREFIX = {operator.neg: "-", operator.invert: "~"}


def statements(
    code: fx.Graph, leaves: dict[fx.Node, str], outputs: list[fx.Node], taken: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return a statement for each call, and the variables that then hold the `outputs`.

    `leaves` has an expression for each placeholder. No variable gets a name that is `taken`.
    """
    calls = [node for node in code.nodes if node not in leaves]
    variables = variable_names([(x.all_input_nodes, [x]) for x in calls], outputs, taken)
    printer = _Printer(leaves | variables)
    lines = [f"{variables[node]} = {printer.call(node)}" for node in calls]
    return lines, [printer.value(node) for node in outputs]


class _Printer:
    def __init__(self, expressions: dict[fx.Node, str]) -> None:
        self._expressions = expressions

    def call(self, node: fx.Node) -> str:
        target, operands = node.target, node.args
        if node.op == "call_method":
            method = "" if target == "__call__" else f".{target}"
            return f"{self.value(operands[0])}{method}({self._listed(operands[1:], node.kwargs)})"
        if target is getattr:
            return f"{self.value(operands[0])}.{operands[1]}"
        if target is operator.getitem:
            parts = operands[1] if isinstance(operands[1], tuple) else operands[1:]
            return f"{self.value(operands[0])}[{', '.join(map(self._index, parts)) or '()'}]"
        if target in _INFIX:
            return f" {_INFIX[target]} ".join(map(self.value, operands))
        if target in _PREFIX:
            return f"{_PREFIX[target]}{self.value(operands[0])}"
        keywords = without_defaults(target, node.kwargs)
        return f"{_public_name(target)}({self._listed(operands, keywords)})"

    def value(self, value: Any) -> str:
        return literal(value, self._special)

    def _special(self, value: Any) -> str | None:
        if isinstance(value, fx.Node):
            return self._expressions[value]
        return str(value) if isinstance(value, torch.dtype) else None

    def _listed(self, operands: tuple[Any, ...], keywords: dict[str, Any]) -> str:
        named = (f"{key}={self.value(value)}" for key, value in keywords.items())
        return ", ".join([*map(self.value, operands), *named])

    def _index(self, part: Any) -> str:
        if not isinstance(part, slice):
            return "..." if part is Ellipsis else self.value(part)
        bounds = [part.start, part.stop] + ([] if part.step in (None, 1) else [part.step])
        return ":".join("" if bound is None else self.value(bound) for bound in bounds)


def _public_name(function: Callable[..., Any]) -> str:
    for prefix, namespace in _NAMESPACES.items():
        names = [x for x, found in vars(namespace).items() if found is function and x[0] != "_"]
        if names:
            return f"{prefix}.{function.__name__ if function.__name__ in names else names[0]}"
    raise Unsupported(f"{function.__name__} is not one of PyTorch's public functions")
