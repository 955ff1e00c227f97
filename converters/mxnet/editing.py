"""What the passes that rewrite a lowered graph share."""

from dataclasses import replace
from typing import Any

from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.passes.modes import pruned


def without_dead_nodes(graph: Graph) -> Graph:
    """Prune the graph. Training keeps its weights, since even an unused one needs a gradient."""
    return replace(graph, nodes=pruned(graph).nodes) if graph.training else pruned(graph)


class Editor:
    """Collects a graph's new nodes: copied ones, built ones, and those that only MXNet has."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._builder = GraphBuilder(graph.types)
        self.nodes: list[Node] = []
        self.types, self._weights = dict(graph.types), dict(graph.weights)

    def stand_for(self, node: Node) -> None:
        """Name the next nodes after this one."""
        self._builder.node_name, self._builder.stem = node.name, node.output

    def tensor(self, name: str) -> Tensor:
        return self._builder.leaf(name, self.types[name])

    def emit(self, tensor: Tensor, name: str | None = None) -> str:
        """Add the nodes that compute a tensor, and return its name.

        With `name`, it replaces that old tensor.
        """
        if name and tensor.producer:
            tensor.name = name
        subgraph = self._builder.build([self._builder.named(tensor, name or tensor.name)])
        self.nodes += subgraph.nodes
        self.types |= subgraph.types
        self._weights |= subgraph.weights
        return name or tensor.name

    def add(self, op: str, inputs: list[str], kind: TensorType, /, **attributes: Any) -> Tensor:
        name = self._builder.fresh_name()
        self.types[name] = kind
        self.nodes.append(Node(self._builder.node_name, op, tuple(inputs), name, attributes))
        return self.tensor(name)

    def finished(self) -> Graph:
        graph = replace(self._graph, types=self.types, weights=self._weights)
        return without_dead_nodes(replace(graph, nodes=tuple(self.nodes)))
