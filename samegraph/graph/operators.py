"""The table in which a converter keeps its operators, and the walks that apply them."""

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from samegraph.errors import Unsupported
from samegraph.graph.builder import GraphBuilder
from samegraph.graph.decompositions.table import DECOMPOSITIONS
from samegraph.graph.model import Graph, Node, TensorType

Operator = TypeVar("Operator", bound=Callable[..., Any])
Condition = Callable[..., object]
"""Takes a node's operand types by position and its attributes by keyword."""
Scope = Callable[[int, Node], AbstractContextManager[Any]]
"""Takes a node and its place, and labels what the framework makes meanwhile, for its profiler."""


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any]
    when: Condition | None
    takes_types: bool = False

    def covers(self, node: Node, types: dict[str, TensorType]) -> bool:
        operands = (types[name] for name in node.inputs)
        return self.when is None or bool(self.when(*operands, **node.attributes))


def _takes_types(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "types" in inspect.signature(function).parameters


class OperatorTable:
    """An operator is a function: the node's inputs by position, its attributes by keyword.

    One with a parameter named `types` also gets the types of the inputs, and last the output's.
    """

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._native: dict[str, _Entry] = {}
        self._rewrites: dict[str, list[_Entry]] = {}

    def copy_for(self, framework: str) -> "OperatorTable":
        """A table to add to, for a framework that reads the same format."""
        table = OperatorTable(framework)
        table._native = dict(self._native)
        table._rewrites = {op: list(entries) for op, entries in self._rewrites.items()}
        return table

    def register(self, op: str, when: Condition | None = None) -> Callable[[Operator], Operator]:
        """A node that `when` turns down goes to the shared decomposition."""

        def add(function: Operator) -> Operator:
            if op in self._native:
                raise ValueError(f"{op} is registered twice for {self._framework}")
            self._native[op] = _Entry(function, when, _takes_types(function))
            return function

        return add

    def rewrite(self, op: str, when: Condition | None = None) -> Callable[[Operator], Operator]:
        """A decomposition of this framework's own, on a sketch's tensors. It comes first."""

        def add(function: Operator) -> Operator:
            self._rewrites.setdefault(op, []).append(_Entry(function, when))
            return function

        return add

    def lower(self, graph: Graph, avoided: Collection[str] = ()) -> Graph:
        """The same graph in this table's operators. A refusal lists all that is missing.

        The `avoided` operators are decomposed even where the framework has them.
        """
        if graph.unsupported_reason and graph.training:
            raise Unsupported(
                f"only PyTorch can train this module, as it is: {graph.unsupported_reason}"
            )
        if graph.unsupported_reason:
            raise Unsupported(
                f"only engines that read ONNX can run this file: {graph.unsupported_reason}"
            )
        lowered = replace(graph, types=dict(graph.types), weights=dict(graph.weights))
        builder, state = GraphBuilder(graph.types), set(graph.state)
        nodes, missing, waiting = [], set(), list(reversed(graph.nodes))
        while waiting:
            node = waiting.pop()
            try:
                is_avoided = node.op in avoided
                rule = DECOMPOSITIONS[node.op] if is_avoided else self._rule(node, lowered.types)
                if rule is None:
                    nodes.append(node)
                else:
                    waiting += reversed(expand(node, rule, lowered, state, builder))
            except Unsupported as error:
                missing.add(f"{node.op} {error}".strip())
        if missing:
            listed = ", ".join(sorted(missing))
            raise Unsupported(f"the {self._framework} converter has no {listed}")
        return replace(lowered, nodes=tuple(nodes))

    def _rule(self, node: Node, types: dict[str, TensorType]) -> Callable[..., Any] | None:
        """What decomposes the node, or nothing if the framework takes it whole."""
        for rewrite in self._rewrites.get(node.op, ()):
            if rewrite.covers(node, types):
                return rewrite.function
        if node.op in self._native and self._native[node.op].covers(node, types):
            return None
        if node.op not in DECOMPOSITIONS:
            operands = " and ".join(dict.fromkeys(types[name].dtype for name in node.inputs))
            raise Unsupported(f"for these {operands} operands" if node.op in self._native else "")
        return DECOMPOSITIONS[node.op]

    def apply(self, node: Node, operands: list[Any], types: dict[str, TensorType]) -> Any:
        entry, attributes = self._native[node.op], node.attributes
        if entry.takes_types:
            attributes = attributes | {"types": [types[n] for n in (*node.inputs, node.output)]}
        try:
            return entry.function(*operands, **attributes)
        except Unsupported as error:
            raise Unsupported(f"node {node.name}: {error}") from error

    def evaluate(
        self,
        graph: Graph,
        leaves: dict[str, Any],
        nodes: Iterable[Node] | None = None,
        scope: Scope | None = None,
    ) -> list[Any]:
        """The graph's outputs, given the framework's values for its inputs and weights."""
        values = dict(leaves)
        for index, node in enumerate(graph.nodes if nodes is None else nodes):
            with scope(index, node) if scope else nullcontext():
                made = self.apply(node, [values[name] for name in node.inputs], graph.types)
            values.update(zip(node.outputs, made if node.extra_outputs else [made], strict=True))
        return [values[name] for name in graph.outputs]


def with_nodes_replaced(
    graph: Graph, rule_for: Callable[[Node], Callable[..., Any] | None]
) -> Graph:
    """The graph with each node that has a rule replaced by what the rule makes of its operands."""
    graph = replace(graph, types=dict(graph.types), weights=dict(graph.weights))
    builder, state = GraphBuilder(graph.types), set(graph.state)
    nodes = []
    for node in graph.nodes:
        rule = rule_for(node)
        nodes += expand(node, rule, graph, state, builder) if rule else [node]
    return replace(graph, nodes=tuple(nodes))


def expand(
    node: Node, rule: Callable[..., Any], graph: Graph, state: set[str], builder: GraphBuilder
) -> list[Node]:
    """The nodes that stand for one. Their types and constants are added to the graph."""
    builder.node_name, builder.stem = node.name, node.output
    operands = [
        builder.weight(name, graph.weights[name], is_constant=name not in state)
        if name in graph.weights
        else builder.leaf(name, graph.types[name])
        for name in node.inputs
    ]
    made = rule(*operands, **node.attributes)
    results = []
    for name, tensor in zip(node.outputs, made if node.extra_outputs else [made], strict=True):
        assert tensor.type == graph.types[name], f"{node.op} decomposed into another type"
        if tensor.producer and tensor not in results:
            tensor.name = name
        results.append(builder.named(tensor, name))
    drawing = builder.draw(results)
    graph.types.update(drawing.types)
    graph.weights.update(drawing.weights)
    return drawing.nodes
