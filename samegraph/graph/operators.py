"""A converter's table of operators, which lowers a graph and evaluates it in a framework."""

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from samegraph.errors import NeedsOnnxEngine, Unsupported
from samegraph.graph.builder import GraphBuilder
from samegraph.graph.decompositions.table import DECOMPOSITIONS
from samegraph.graph.model import Graph, Node, TensorType

Operator = TypeVar("Operator", bound=Callable[..., Any])
Condition = Callable[..., object]
"""Takes a node's operand types by position and its attributes by keyword."""
Scope = Callable[[int, Node], AbstractContextManager[Any]]
"""Takes a node's index and the node, and labels the framework's operators for it, for profiling."""


@dataclass(frozen=True)
class _Entry:
    """An implementation or a decomposition of an operator, and the nodes that it applies to."""

    function: Callable[..., Any]
    when: Condition | None
    """Selects those nodes. None selects them all."""
    takes_types: bool = False
    """Whether the function has a `types` parameter (see `OperatorTable`)."""

    def covers(self, node: Node, types: dict[str, TensorType]) -> bool:
        operands = (types[name] for name in node.inputs)
        return self.when is None or bool(self.when(*operands, **node.attributes))


def _takes_types(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "types" in inspect.signature(function).parameters


class OperatorTable:
    """Maps the canonical operators to one framework's implementations.

    An implementation is a function that takes the node's inputs by position and its attributes by
    keyword. If it has a parameter named `types`, that gets the inputs' types, then the output's.
    """

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._native: dict[str, _Entry] = {}
        self._rewrites: dict[str, list[_Entry]] = {}

    def copy_for(self, framework: str) -> "OperatorTable":
        """Copy the table, to extend it for another framework that reads the same format."""
        table = OperatorTable(framework)
        table._native = dict(self._native)
        table._rewrites = {op: list(entries) for op, entries in self._rewrites.items()}
        return table

    def register(self, op: str, when: Condition | None = None) -> Callable[[Operator], Operator]:
        """Register the decorated function as the framework's implementation of `op`.

        A node that `when` rejects is instead decomposed into simpler operators, by the rule that
        all frameworks share.
        """

        def add(function: Operator) -> Operator:
            if op in self._native:
                raise ValueError(f"{op} is registered twice for {self._framework}")
            self._native[op] = _Entry(function, when, _takes_types(function))
            return function

        return add

    def rewrite(self, op: str, when: Condition | None = None) -> Callable[[Operator], Operator]:
        """Register a decomposition of `op` for this framework, on `GraphBuilder` tensors.

        The decomposition takes priority over the framework's implementation of `op`, and over the
        decomposition that all frameworks share.
        """

        def add(function: Operator) -> Operator:
            self._rewrites.setdefault(op, []).append(_Entry(function, when))
            return function

        return add

    def lower(self, graph: Graph, avoided: Collection[str] = ()) -> Graph:
        """Decompose the graph until it has only this table's operators.

        The `avoided` operators are decomposed even where the framework has them. Raises
        `Unsupported`, listing every operator that is missing.
        """
        if reason := graph.unsupported_reason:
            if graph.training:
                raise Unsupported(f"only PyTorch can train this module, as it is: {reason}")
            raise NeedsOnnxEngine(f"only engines that read ONNX can run this file: {reason}")
        lowered = replace(graph, types=dict(graph.types), weights=dict(graph.weights))
        builder = GraphBuilder(graph.types)
        state = set(graph.state)
        nodes, missing = [], set()
        waiting = list(reversed(graph.nodes))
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
        """Find the node's decomposition. Returns None if the framework runs the node as it is."""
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
        """Call the framework's implementation of one node on its operands."""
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
        """Compute the graph's outputs, given the framework's values for its inputs and weights.

        `nodes`, if given, are evaluated instead of the graph's own.
        """
        values = dict(leaves)
        for index, node in enumerate(graph.nodes if nodes is None else nodes):
            with scope(index, node) if scope else nullcontext():
                made = self.apply(node, [values[name] for name in node.inputs], graph.types)
            values.update(zip(node.outputs, made if node.extra_outputs else [made], strict=True))
        return [values[name] for name in graph.outputs]


def with_nodes_replaced(
    graph: Graph, rule_for: Callable[[Node], Callable[..., Any] | None]
) -> Graph:
    """Replace each node for which `rule_for` gives a rule with the nodes that the rule builds."""
    graph = replace(graph, types=dict(graph.types), weights=dict(graph.weights))
    builder = GraphBuilder(graph.types)
    state = set(graph.state)
    nodes = []
    for node in graph.nodes:
        rule = rule_for(node)
        nodes += expand(node, rule, graph, state, builder) if rule else [node]
    return replace(graph, nodes=tuple(nodes))


def expand(
    node: Node, rule: Callable[..., Any], graph: Graph, state: set[str], builder: GraphBuilder
) -> list[Node]:
    """Return the nodes that `rule` builds to replace one node.

    Their tensors' types and constants are added to `graph` in place. `state` names the weights that
    training changes, which must not be folded.
    """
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
        # Rename a newly computed tensor in place. For any other, `named` adds a copy.
        if tensor.producer and tensor not in results:
            tensor.name = name
        results.append(builder.named(tensor, name))
    subgraph = builder.build(results)
    graph.types.update(subgraph.types)
    graph.weights.update(subgraph.weights)
    return subgraph.nodes
