"""Who makes each tensor, and how often it is read."""

from collections import Counter

from samegraph.graph.model import Graph, Node


def readings(graph: Graph) -> Counter[str]:
    """How often each tensor is read. To be an output counts."""
    return Counter(name for node in graph.nodes for name in node.inputs) + Counter(graph.outputs)


def makers_of(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.outputs}
