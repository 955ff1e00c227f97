"""The pass that moves a whole graph to channels-last, instead of transposing at each operator."""

from dataclasses import dataclass, field, replace

import numpy as np

from samegraph.graph.model import Arrays, Graph, Node, TensorType

Order = tuple[int, ...]
"""A permutation of a tensor's canonical axes."""

NHWC: Order = (0, 2, 3, 1)
HWIO: Order = (2, 3, 1, 0)
_SPATIAL = {"Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "BatchNormalization"}
_ANY_LAYOUT = {"Relu", "Dropout", "Add", "Mul", "Concat"}


@dataclass(frozen=True)
class Layout:
    """The tensors that a program keeps with their axes in another order."""

    orders: dict[str, Order] = field(default_factory=dict)

    def store(self, arrays: Arrays) -> Arrays:
        return {
            name: array.transpose(self.orders[name]) if name in self.orders else array
            for name, array in arrays.items()
        }

    def restore(self, arrays: Arrays) -> Arrays:
        return Layout({name: _inverse(order) for name, order in self.orders.items()}).store(arrays)


def channels_last(graph: Graph) -> tuple[Graph, Layout]:
    """Images become NHWC, filters HWIO, and dense weights input by output.

    Inputs and weights are stored as their first consumer wants them, and outputs stay as they
    are made, so a Transpose remains only where the order matters, such as before a flatten.
    """
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.add(node)
    layout = Layout(
        {name: order for name, order in rewriter.orders.items() if order != tuple(sorted(order))}
    )
    weights = layout.store(graph.weights)
    return replace(
        graph, nodes=tuple(rewriter.nodes), types=rewriter.types, weights=weights
    ), layout


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: list[Node] = []
        self.types = dict(graph.types)
        self.orders: dict[str, Order] = {}

    def add(self, node: Node) -> None:
        wanted = [self._canonical(name) for name in node.inputs]
        made = self._canonical(node.output)
        attributes = dict(node.attributes)
        if node.op in _SPATIAL and len(made) == 4:
            wanted[0] = made = NHWC
            if node.op == "Conv":
                wanted[1] = HWIO
        elif node.op in _ANY_LAYOUT and all(len(order) == 4 for order in wanted):
            if any(self.orders.get(name, NHWC) == NHWC for name in node.inputs):
                wanted, made = [NHWC] * len(wanted), NHWC
                if node.op == "Concat":
                    attributes["axis"] = NHWC.index(attributes["axis"])
        elif node.op == "Gemm" and attributes["transpose_b"] and node.inputs[1] not in self.orders:
            wanted[1], attributes["transpose_b"] = (1, 0), False
        inputs = tuple(map(self._in_order, node.inputs, wanted))
        self._settle(node.output, made)
        self.nodes.append(replace(node, inputs=inputs, attributes=attributes))

    def _canonical(self, name: str) -> Order:
        return tuple(range(len(self._graph.types[name].shape)))

    def _typed(self, name: str, order: Order) -> TensorType:
        kind = self._graph.types[name]
        return replace(kind, shape=tuple(kind.shape[axis] for axis in order))

    def _settle(self, name: str, order: Order) -> None:
        self.orders[name] = order
        self.types[name] = self._typed(name, order)

    def _in_order(self, name: str, order: Order) -> str:
        if name not in self.orders:
            self._settle(name, order)
        if self.orders[name] == order:
            return name
        moved = f"{name}:axes{''.join(map(str, order))}"
        if moved not in self.types:
            self.types[moved] = self._typed(name, order)
            perm = tuple(self.orders[name].index(axis) for axis in order)
            long_axes = [axis for axis in perm if self.types[name].shape[axis] != 1]
            if long_axes == sorted(long_axes):  # no element changes place
                shape = self.types[moved].shape
                self.nodes.append(Node(moved, "Reshape", (name,), moved, {"shape": shape}))
            else:
                self.nodes.append(Node(moved, "Transpose", (name,), moved, {"perm": perm}))
        return moved


def _inverse(order: Order) -> Order:
    return tuple(int(axis) for axis in np.argsort(order))
