"""Each tensor's producer and number of uses, for the passes that tune a graph."""

from collections.abc import Callable
from dataclasses import replace

from samegraph.graph.edges import producers_of, use_counts
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.modes import pruned


class Links:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers, self.uses = producers_of(graph), use_counts(graph)
        self._constants = graph.weights.keys() - set(graph.state)

    def producer(self, name: str, *ops: str, uses: int = 1) -> Node | None:
        """Return the tensor's producer, if it is one of `ops` and the tensor has this many uses."""
        node = self.producers.get(name)
        return node if node and node.op in ops and self.uses[name] == uses else None

    def shape(self, name: str) -> tuple[int, ...]:
        return self.graph.types[name].shape

    def number(self, name: str) -> float | None:
        """Return the tensor's value, if it is a constant with one element."""
        is_number = name in self._constants and self.graph.types[name].size == 1
        return float(self.graph.weights[name].item()) if is_number else None


def rewritten(graph: Graph, rule: Callable[[Node, Links], Node | None]) -> Graph:
    """Replace each node for which `rule` gives another with the same output, and prune the rest."""
    links = Links(graph)
    return pruned(replace(graph, nodes=tuple(rule(node, links) or node for node in graph.nodes)))
