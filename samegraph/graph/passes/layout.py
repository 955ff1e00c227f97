"""The pass that moves a whole graph to channels-last, instead of transposing at each operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.model import Arrays, Graph, Node, TensorType
from samegraph.graph.padding import halves
from samegraph.graph.shapes import BROADCASTING, REDUCTIONS

Order = tuple[int, ...]
"""A permutation of a tensor's canonical axes."""

_FILTERED = ("Conv", "ConvTranspose")
# The operators on images, which must know which axis holds the channels.
SPATIAL = {
    *_FILTERED,
    *("AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
    *("BatchNormalization", "GroupNormalization", "LRN"),
}
# The operators that work in any order of axes, once their attributes are permuted to match.
_ANY_LAYOUT = {
    *BROADCASTING,
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Dropout", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("HardSigmoid", "HardSwish", "IsNaN", "LeakyRelu", "Log", "Neg", "Not", "Relu", "Sigmoid"),
    *("Sign", "Sin", "Softplus", "Sqrt", "Tanh"),
    *("ArgMax", "Concat", "CumSum", "Expand", "Pad", "Slice"),
}


@dataclass(frozen=True)
class Layout:
    """The tensors that a program keeps with their axes in another order."""

    orders: dict[str, Order] = field(default_factory=dict)
    """By tensor name, the permutation that takes the canonical axes to the program's."""

    def store(self, arrays: Arrays) -> Arrays:
        """Transpose canonical arrays to the order in which the program keeps them."""
        return {
            name: array.transpose(self.orders[name]) if name in self.orders else array
            for name, array in arrays.items()
        }

    def restore(self, arrays: Arrays) -> Arrays:
        """Transpose the program's arrays back to the canonical order."""
        return Layout({name: _inverse(order) for name, order in self.orders.items()}).store(arrays)

    def after(self, earlier: "Layout") -> "Layout":
        """Compose two layouts: `earlier` was applied to the graph first, and then this one."""
        orders = dict(earlier.orders)
        for name, order in self.orders.items():
            orders[name] = _permuted(orders[name], order) if name in orders else order
        return replace(self, orders=orders)


def channels_last(graph: Graph) -> tuple[Graph, Layout]:
    """Make images NHWC, filters HWIO, and dense weights input by output; likewise in 3-D.

    Inputs and weights are stored in the order that their first consumer needs, and outputs keep the
    order in which they are computed. A Transpose thus remains only where the order matters, such as
    before a flatten. Tensors that neither come from a spatial operator nor lead to one are
    unchanged.
    """
    return _rewritten(graph, _Rewriter(graph, moves_images=True))


def filters_last(graph: Graph) -> tuple[Graph, Layout]:
    """Store weights as `channels_last` does, but keep the images NCHW."""
    return _rewritten(graph, _Rewriter(graph, moves_images=False))


def channels_last_where(graph: Graph, takes: Callable[[Node], bool]) -> tuple[Graph, Layout]:
    """Use cuDNN's NHWC images and OHWI filters for the spatial nodes that `takes` accepts."""
    return _rewritten(graph, _CudnnRewriter(graph, takes))


def _rewritten(graph: Graph, rewriter: "_Rewriter") -> tuple[Graph, Layout]:
    for node in graph.nodes:
        rewriter.add(node)
    orders = rewriter.orders.items()
    layout = Layout({name: order for name, order in orders if order != _canonical(len(order))})
    weights = layout.store(graph.weights)
    graph = replace(graph, nodes=tuple(rewriter.nodes), types=rewriter.types, weights=weights)
    return graph, layout


def has_images(graph: Graph) -> bool:
    """Whether the graph has a spatial operator, so that its layout can matter."""
    return any(node.op in SPATIAL for node in graph.nodes)


def _canonical(rank: int) -> Order:
    return tuple(range(rank))


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else _canonical(rank)


def _inverse(order: Order) -> Order:
    return tuple(int(axis) for axis in np.argsort(order))


def _permuted(values: Sequence[int], order: Order) -> tuple[int, ...]:
    return tuple(values[axis] for axis in order)


def _free_operands(node: Node, types: dict[str, TensorType]) -> tuple[str, ...]:
    """List the operands that can be channels-last along with the result, without a transpose."""
    given, made = types[node.inputs[0]].shape, types[node.output].shape
    if node.op in _ANY_LAYOUT:
        is_free = True
    elif node.op == "Reshape":
        # A Reshape must keep the batch and channel axes, and a Gather must keep the rank.
        is_free = given[:2] == made[:2] and len(given) in (3, 4, 5)
    elif node.op == "Gather":
        is_free = len(given) == len(made)
    else:
        is_free = node.op in ("Softmax", "LogSoftmax") and node.attributes["axis"] == 1
    if not is_free or len(made) not in (3, 4, 5):
        return ()
    return node.inputs if node.op in _ANY_LAYOUT else node.inputs[:1]


def _feeding_spatial(graph: Graph, takes: Callable[[Node], bool] = lambda _: True) -> set[str]:
    """The tensors that reach a spatial operator only through nodes that accept any layout."""
    feeding: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op in SPATIAL and takes(node):
            feeding.add(node.inputs[0])
        elif node.output in feeding:
            feeding.update(_free_operands(node, graph.types))
    return feeding


def _reordered(attributes: dict[str, Any], order: Order) -> dict[str, Any]:
    """Permute the attributes that name axes or have a value for each axis."""
    moved = dict(attributes)
    for key, value in attributes.items():
        if key == "axis":
            moved[key] = order.index(value)
        elif key == "axes":
            moved[key] = tuple(sorted(map(order.index, value)))
        elif key == "pads":
            moved[key] = tuple(pad for side in halves(value) for pad in _permuted(side, order))
        elif key in ("shape", "starts", "ends", "steps"):
            moved[key] = _permuted(value, order)
    return moved


def _transpose(name: str, source: str, output: str, shape: Sequence[int], perm: Order) -> Node:
    """Make a Transpose node, or a Reshape if no element moves in memory."""
    long_axes = [axis for axis in perm if shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return Node(name, "Reshape", (source,), output, {"shape": _permuted(shape, perm)})
    return Node(name, "Transpose", (source,), output, {"perm": perm})


class _Rewriter:
    """Rebuilds a graph node by node, choosing each tensor's order of axes."""

    def __init__(self, graph: Graph, moves_images: bool) -> None:
        self._graph, self._moves_images = graph, moves_images
        self._feeds_spatial = _feeding_spatial(graph) if moves_images else set()
        self._outputs = set(graph.outputs)
        self._fresh_name = GraphBuilder(graph.types).fresh_name
        self._copies: dict[tuple[str, Order], str] = {}
        self.nodes: list[Node] = []
        self.types = dict(graph.types)
        self.orders: dict[str, Order] = {}

    def add(self, node: Node) -> None:
        free = _free_operands(node, self._graph.types)
        if node.op in SPATIAL:
            self._add_spatial(node)
        elif node.op == "Transpose":
            self._add_transpose(node)
        elif node.op in REDUCTIONS:
            self._add_reduction(node)
        elif free and self._moves_images and self._prefers_channels_last(node, free):
            self._add_channels_last(node, free)
        elif node.attributes.get("transpose_b") and node.inputs[1] not in self.orders:
            # Store a Gemm's weight already transposed, unless its order has been chosen before.
            self._emit(replace(node, attributes={"transpose_b": False}), {1: (1, 0)})
        else:
            self._emit(node, {})

    def _add_spatial(self, node: Node) -> None:
        rank = self._rank(node.output)
        wanted = {0: _channels_last(rank) if self._moves_images else _canonical(rank)}
        if node.op in _FILTERED:
            wanted[1] = (*range(2, rank), 1, 0)
        self._emit(node, wanted, wanted[0])

    def _add_transpose(self, node: Node) -> None:
        """Merge the model's Transpose with the change of layout, into one node at most."""
        (source,) = node.inputs
        rank = self._rank(node.output)
        if rank == 2 and source in self._graph.weights and source not in self.orders:
            # Store the weight already transposed, so that the program need not transpose it.
            self._set_order(source, tuple(node.attributes["perm"]))
        held = self._order(source)
        made = _channels_last(rank) if node.output in self._feeds_spatial else _canonical(rank)
        perm = tuple(held.index(axis) for axis in _permuted(node.attributes["perm"], made))
        self._set_order(node.output, made)
        shape = self.types[source].shape
        self.nodes.append(_transpose(node.name, source, node.output, shape, perm))

    def _add_reduction(self, node: Node) -> None:
        held = self._order(node.inputs[0])
        attributes = node.attributes
        kept = [axis for axis in held if attributes["keepdims"] or axis not in attributes["axes"]]
        made = tuple(map(sorted(kept).index, kept))
        self._emit(replace(node, attributes=_reordered(attributes, held)), {0: held}, made)

    def _add_channels_last(self, node: Node, free: Sequence[str]) -> None:
        made = _channels_last(self._rank(node.output))
        wanted = {
            index: made if node.op in BROADCASTING else _channels_last(self._rank(name))
            for index, name in enumerate(free)
            if self._rank(name)
        }
        self._emit(replace(node, attributes=_reordered(node.attributes, made)), wanted, made)

    def _prefers_channels_last(self, node: Node, free: Sequence[str]) -> bool:
        """Whether channels-last is the choice that transposes fewer elements."""
        ordered = [name for name in free if name in self.orders]
        if not ordered and node.output in self._outputs:
            # Put an unconnected node on images in channels-last. The parity gate checks nodes in
            # isolation, and should test the layout in which they usually run.
            return self._rank(node.output) > 3
        last = [name for name in ordered if self.orders[name] == _channels_last(self._rank(name))]
        last = [name for name in last if self._rank(name) > 2]
        saved = sum(map(self._cost, last))
        if node.output in self._feeds_spatial:
            saved += self._cost(node.output)
        spent = sum(map(self._cost, set(ordered).difference(last)))
        return saved >= spent if last else saved > spent

    def _cost(self, name: str) -> int:
        """The number of elements that move when the tensor changes between the two layouts."""
        kind = self._graph.types[name]
        moves = len(kind.shape) > 2 and 1 < kind.shape[1] < kind.size // kind.shape[0]
        return kind.size if moves else 0

    def _emit(self, node: Node, wanted: dict[int, Order], made: Order | None = None) -> None:
        """Append the node, with its operands and outputs in the given orders of axes.

        `wanted` maps an operand's index to its order, and `made` is the outputs' order. Any order
        that is not given is the canonical one.
        """
        inputs = tuple(
            self._in_order(name, wanted.get(index, _canonical(self._rank(name))))
            for index, name in enumerate(node.inputs)
        )
        for name in node.outputs:
            self._set_order(name, made or _canonical(self._rank(name)))
        self.nodes.append(replace(node, inputs=inputs))

    def _rank(self, name: str) -> int:
        return len(self._graph.types[name].shape)

    def _order(self, name: str) -> Order:
        return self.orders.setdefault(name, _canonical(self._rank(name)))

    def _set_order(self, name: str, order: Order) -> None:
        kind = self._graph.types[name]
        self.orders[name] = order
        self.types[name] = replace(kind, shape=_permuted(kind.shape, order))

    def _in_order(self, name: str, order: Order) -> str:
        """Return the name of the tensor in this order of axes, adding a transposed copy if needed.

        If `order` has more axes than the tensor, leading axes of size 1 are added for broadcasting.
        """
        added = len(order) - self._rank(name)
        if name not in self.orders:
            self._set_order(name, tuple(axis - added for axis in order if axis >= added))
        if self.orders[name] == order:
            return name
        if (name, order) not in self._copies:
            held = (*range(added), *(axis + added for axis in self.orders[name]))
            self._copies[name, order] = self._copy(name, tuple(map(held.index, order)))
        return self._copies[name, order]

    def _copy(self, name: str, perm: Order) -> str:
        kind = self.types[name]
        copy = self._fresh_name(f"{name}:axes{''.join(map(str, perm))}")
        shape = (1,) * (len(perm) - len(kind.shape)) + kind.shape
        node = _transpose(copy, name, copy, shape, perm)
        if node.op == "Transpose" and shape != kind.shape:
            aligned = self._copy(name, _canonical(len(perm)))
            node = replace(node, inputs=(aligned,))
        self.types[copy] = replace(kind, shape=_permuted(shape, perm))
        self.nodes.append(node)
        return copy


class _CudnnRewriter(_Rewriter):
    """Moves the spatial nodes that `takes` accepts to NHWC, and leaves the others in NCHW."""

    def __init__(self, graph: Graph, takes: Callable[[Node], bool]) -> None:
        super().__init__(graph, moves_images=True)
        self._feeds_spatial = _feeding_spatial(graph, takes)
        self._takes = takes

    def add(self, node: Node) -> None:
        if node.op in SPATIAL and self._takes(node):
            order = _channels_last(self._rank(node.output))
            self._emit(node, {0: order, 1: order} if node.op in _FILTERED else {0: order}, order)
        elif node.op in SPATIAL or node.op == "Gemm":
            self._emit(node, {})
        else:
            super().add(node)
