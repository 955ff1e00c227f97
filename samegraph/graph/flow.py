"""Where gradients flow in a graph."""

from collections.abc import Iterable

from samegraph.graph.model import Graph, Node

_STEP_FUNCTIONS = ("Floor", "Ceil", "Round", "Sign")


def differentiable_inputs(graph: Graph, node: Node) -> list[str]:
    """List the inputs to which the node passes a gradient."""
    if node.op in _STEP_FUNCTIONS or not graph.types[node.output].is_float:
        return []
    # Batch norm's last two inputs are its running statistics, which get no gradient.
    operands = node.inputs[:3] if node.op == "BatchNormalization" else node.inputs
    return [name for name in operands if graph.types[name].is_float]


def downstream(graph: Graph, sources: Iterable[str]) -> set[str]:
    """Find the sources, and every tensor that has a gradient with respect to a source."""
    reached = set(sources)
    for node in graph.nodes:
        if reached.intersection(differentiable_inputs(graph, node)):
            reached.update(node.outputs)
    return reached


def upstream(graph: Graph, output: str) -> set[str]:
    """Find the tensors with respect to which the output has a gradient."""
    reached = {output}
    for node in reversed(graph.nodes):
        if reached.intersection(node.outputs):
            reached.update(differentiable_inputs(graph, node))
    return reached


def reached_from(graph: Graph, starts: tuple[str, ...]) -> set[str]:
    """Find the `starts`, and every tensor computed from them, with or without a gradient."""
    reached = set(starts)
    for node in graph.nodes:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
    return reached
