"""Who makes each tensor, and who reads it."""

from collections import Counter, defaultdict

from samegraph.graph.model import Graph, Node


def readings(graph: Graph) -> Counter[str]:
    """How often each tensor is read. To be an output counts."""
    return Counter(name for node in graph.nodes for name in node.inputs) + Counter(graph.outputs)


def consumers_of(graph: Graph) -> defaultdict[str, list[Node]]:
    """A node that reads a tensor twice stands there once."""
    consumers = defaultdict(list)
    for node in graph.nodes:
        for name in dict.fromkeys(node.inputs):
            consumers[name].append(node)
    return consumers


def producers_of(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.outputs}
