"""The table in which a converter keeps its operators, and the walk that applies them."""

from collections.abc import Callable
from typing import Any, TypeVar

from samegraph.errors import Unsupported
from samegraph.graph.model import Graph, Node

Operator = TypeVar("Operator", bound=Callable[..., Any])


class OperatorTable:
    """An operator is a function: the node's inputs by position, its attributes by keyword."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._functions: dict[str, Callable[..., Any]] = {}

    def register(self, op: str) -> Callable[[Operator], Operator]:
        def add(function: Operator) -> Operator:
            if op in self._functions:
                raise ValueError(f"{op} is registered twice for {self._framework}")
            self._functions[op] = function
            return function

        return add

    def require(self, graph: Graph) -> None:
        if missing := sorted({node.op for node in graph.nodes} - set(self._functions)):
            raise Unsupported(f"the {self._framework} converter has no {', '.join(missing)}")

    def apply(self, node: Node, operands: list[Any]) -> Any:
        try:
            return self._functions[node.op](*operands, **node.attributes)
        except Unsupported as error:
            raise Unsupported(f"node {node.name}: {error}") from error

    def evaluate(self, graph: Graph, leaves: dict[str, Any]) -> list[Any]:
        """The graph's outputs, given the framework's values for its inputs and weights."""
        values = dict(leaves)
        for node in graph.nodes:
            values[node.output] = self.apply(node, [values[name] for name in node.inputs])
        return [values[name] for name in graph.outputs]
