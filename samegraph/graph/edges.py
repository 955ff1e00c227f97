"""The producer and the consumers of each tensor."""

from collections import Counter, defaultdict

from samegraph.graph.model import Graph, Node


def use_counts(graph: Graph) -> Counter[str]:
    """Count the uses of each tensor. Being a graph output counts as one."""
    return Counter(name for node in graph.nodes for name in node.inputs) + Counter(graph.outputs)


def consumers_of(graph: Graph) -> defaultdict[str, list[Node]]:
    """Map each tensor to the nodes that read it. A node that reads it twice is listed once."""
    consumers = defaultdict(list)
    for node in graph.nodes:
        for name in dict.fromkeys(node.inputs):
            consumers[name].append(node)
    return consumers


def producers_of(graph: Graph) -> dict[str, Node]:
    """Map each computed tensor to the node that produces it."""
    return {name: node for node in graph.nodes for name in node.outputs}
