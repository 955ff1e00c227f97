"""Finds the nodes of a graph that a framework has fused into one kernel."""

from collections.abc import Collection

from samegraph.graph.edges import consumers_of, producers_of
from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import PRODUCTS


class FusionFinder:
    def __init__(self, graph: Graph) -> None:
        self.producers, self._consumers = producers_of(graph), consumers_of(graph)
        self.from_inputs = set(graph.inputs)
        """The tensors that depend on the batch."""
        self._repeated: set[str] = set()
        firsts: dict[str, str] = {}
        equals: dict[str, str] = {}
        for node in graph.nodes:
            if self.from_inputs.intersection(node.inputs):
                self.from_inputs.update(node.outputs)
            work = repr((node.op, [equals.get(x, x) for x in node.inputs], node.attributes))
            first = equals[node.output] = firsts.setdefault(work, node.output)
            if first != node.output:
                self._repeated |= {first, node.output}

    def fused_into(
        self, last: Node, made_elsewhere: Collection[str], ends: Collection[str] = PRODUCTS
    ) -> list[Node]:
        """The node, and those before it whose results no other kernel makes.

        The search stops after an operator in `ends`. Nodes that a framework may have folded into a
        constant, or merged with an identical node, are left out.
        """
        found = {last.output: last}
        waiting = [] if last.op in ends else list(last.inputs)
        while waiting:
            name = waiting.pop()
            node = self.producers.get(name)
            if node is None or name in made_elsewhere or node.output in found:
                continue
            if name in self.from_inputs and node.output not in self._repeated:
                found[node.output] = node
                if node.op not in ends:
                    waiting += node.inputs
        return list(reversed(found.values()))

    def following(self, node: Node, *ops: str) -> list[Node]:
        """The node's consumer, if it has only one, and that is one of these operators."""
        consumers = self._consumers.get(node.output, [])
        return consumers[:] if len(consumers) == 1 and consumers[0].op in ops else []
