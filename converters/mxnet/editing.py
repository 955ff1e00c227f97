"""What the passes that rewrite a lowered graph share."""

from dataclasses import replace
from typing import Any

from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.passes.modes import pruned


def without_dead_nodes(graph: Graph) -> Graph:
    """Training keeps its weights, since even one that nothing reads is asked for its gradient."""
    return replace(graph, nodes=pruned(graph).nodes) if graph.training else pruned(graph)


class Editor:
    """Collects a graph's new nodes: old ones, sketched ones, and those that only MXNet has."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._sketch = graph, GraphBuilder(graph.types)
        self.nodes: list[Node] = []
        self.types, self._weights = dict(graph.types), dict(graph.weights)

    def stand_for(self, node: Node) -> None:
        """The next nodes are named after this one."""
        self._sketch.node_name, self._sketch.stem = node.name, node.output

    def tensor(self, name: str) -> Tensor:
        return self._sketch.leaf(name, self.types[name])

    def drawn(self, tensor: Tensor, name: str | None = None) -> str:
        """Adds the nodes that make it. `name` is that of an old tensor that it replaces."""
        if name and tensor.producer:
            tensor.name = name
        drawing = self._sketch.draw([self._sketch.named(tensor, name or tensor.name)])
        self.nodes += drawing.nodes
        self.types |= drawing.types
        self._weights |= drawing.weights
        return name or tensor.name

    def add(self, op: str, inputs: list[str], kind: TensorType, /, **attributes: Any) -> Tensor:
        name = self._sketch.fresh_name()
        self.types[name] = kind
        self.nodes.append(Node(self._sketch.node_name, op, tuple(inputs), name, attributes))
        return self.tensor(name)

    def finished(self) -> Graph:
        graph = replace(self._graph, types=self.types, weights=self._weights)
        return without_dead_nodes(replace(graph, nodes=tuple(self.nodes)))
