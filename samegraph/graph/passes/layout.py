"""The pass that moves a whole graph to channels-last, instead of transposing at each operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.model import Arrays, Graph, Node, TensorType
from samegraph.graph.padding import halves
from samegraph.graph.shapes import BROADCASTING, REDUCTIONS, TRIGONOMETRIC

Order = tuple[int, ...]
"""A permutation of a tensor's canonical axes."""

_CONVOLUTIONS = ("Conv", "ConvTranspose")
# The operators on images, which must know which axis holds the channels. These passes record that
# on no node: the converter that calls a pass emits its operators for that layout.
SPATIAL = {
    *_CONVOLUTIONS,
    *("AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
    *("BatchNormalization", "GroupNormalization", "LRN"),
}
# The operators that work in any order of axes, once their attributes are permuted to match.
_ANY_LAYOUT = {
    *BROADCASTING,
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Dropout", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("HardSigmoid", "HardSwish", "IsNaN", "LeakyRelu", "Log", "Neg", "Not", "Relu", "Sigmoid"),
    *("Round", "Sign", "Sin", "Softplus", "Sqrt", "Tanh", *TRIGONOMETRIC),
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


def channels_last_where(graph: Graph, use_nhwc: Callable[[Node], bool]) -> tuple[Graph, Layout]:
    """Use cuDNN's NHWC images and OHWI filters for the spatial nodes that `use_nhwc` accepts."""
    return _rewritten(graph, _CudnnRewriter(graph, use_nhwc))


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


def _operands_sharing_layout(node: Node, types: dict[str, TensorType]) -> tuple[str, ...]:
    """List the operands that can be channels-last along with the result, without a transpose."""
    before, after = types[node.inputs[0]].shape, types[node.output].shape
    if node.op in _ANY_LAYOUT:
        shares_layout = True
    elif node.op == "Reshape":
        # A Reshape must keep the batch and channel axes, and a Gather must keep the rank.
        shares_layout = before[:2] == after[:2] and len(before) in (3, 4, 5)
    elif node.op == "Gather":
        shares_layout = len(before) == len(after)
    else:
        shares_layout = node.op in ("Softmax", "LogSoftmax") and node.attributes["axis"] == 1
    if not shares_layout or len(after) not in (3, 4, 5):
        return ()
    return node.inputs if node.op in _ANY_LAYOUT else node.inputs[:1]


def _feeding_spatial(graph: Graph, use_nhwc: Callable[[Node], bool] = lambda _: True) -> set[str]:
    """The tensors with a path to a spatial operator on which every node accepts any layout."""
    feeding: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op in SPATIAL and use_nhwc(node):
            feeding.add(node.inputs[0])
        elif node.output in feeding:
            feeding.update(_operands_sharing_layout(node, graph.types))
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
    non_unit_axes = [axis for axis in perm if shape[axis] != 1]
    if non_unit_axes == sorted(non_unit_axes):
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
        sharing = _operands_sharing_layout(node, self._graph.types)
        if node.op in SPATIAL:
            self._add_spatial(node)
        elif node.op == "Transpose":
            self._add_transpose(node)
        elif node.op in REDUCTIONS:
            self._add_reduction(node)
        elif sharing and self._moves_images and self._prefers_channels_last(node, sharing):
            self._add_channels_last(node, sharing)
        elif node.attributes.get("transpose_b") and node.inputs[1] not in self.orders:
            # Store a Gemm's weight already transposed, unless its order has been chosen before.
            self._emit(replace(node, attributes={"transpose_b": False}), {1: (1, 0)})
        else:
            self._emit(node, {})

    def _add_spatial(self, node: Node) -> None:
        rank = self._rank(node.output)
        wanted = {0: _channels_last(rank) if self._moves_images else _canonical(rank)}
        if node.op in _CONVOLUTIONS:
            wanted[1] = (*range(2, rank), 1, 0)
        self._emit(node, wanted, wanted[0])

    def _add_transpose(self, node: Node) -> None:
        """Merge the model's Transpose with the change of layout, into one node at most."""
        (source,) = node.inputs
        rank = self._rank(node.output)
        if rank == 2 and source in self._graph.weights and source not in self.orders:
            # Store the weight already transposed, so that the program need not transpose it.
            self._set_order(source, tuple(node.attributes["perm"]))
        in_order = self._order(source)
        out_order = _channels_last(rank) if node.output in self._feeds_spatial else _canonical(rank)
        perm = tuple(in_order.index(axis) for axis in _permuted(node.attributes["perm"], out_order))
        self._set_order(node.output, out_order)
        shape = self.types[source].shape
        self.nodes.append(_transpose(node.name, source, node.output, shape, perm))

    def _add_reduction(self, node: Node) -> None:
        in_order = self._order(node.inputs[0])
        attributes = node.attributes
        keeps_axes = attributes["keepdims"]
        kept = [axis for axis in in_order if keeps_axes or axis not in attributes["axes"]]
        # Renumber the remaining axes from 0, keeping their stored order.
        out_order = tuple(map(sorted(kept).index, kept))
        moved = replace(node, attributes=_reordered(attributes, in_order))
        self._emit(moved, {0: in_order}, out_order)

    def _add_channels_last(self, node: Node, sharing: Sequence[str]) -> None:
        out_order = _channels_last(self._rank(node.output))
        wanted = {
            index: out_order if node.op in BROADCASTING else _channels_last(self._rank(name))
            for index, name in enumerate(sharing)
            if self._rank(name)
        }
        moved = replace(node, attributes=_reordered(node.attributes, out_order))
        self._emit(moved, wanted, out_order)

    def _prefers_channels_last(self, node: Node, sharing: Sequence[str]) -> bool:
        """Whether channels-last is the choice that transposes fewer elements."""
        ordered = [name for name in sharing if name in self.orders]
        if not ordered and node.output in self._outputs:
            # This node reads only inputs or weights and writes an output, as when the parity gate
            # checks it alone. If it makes an image, use channels-last, as the whole model would.
            return self._rank(node.output) > 3
        images = [name for name in ordered if self._rank(name) > 2]
        in_nhwc = [name for name in images if self.orders[name] == _channels_last(self._rank(name))]
        cost_if_nchw = sum(map(self._cost, in_nhwc))
        if node.output in self._feeds_spatial:
            cost_if_nchw += self._cost(node.output)
        cost_if_nhwc = sum(map(self._cost, set(ordered).difference(in_nhwc)))
        # On a tie, choose channels-last only if an operand already is.
        return cost_if_nchw >= cost_if_nhwc if in_nhwc else cost_if_nchw > cost_if_nhwc

    def _cost(self, name: str) -> int:
        """The number of elements that move when the tensor changes between the two layouts."""
        shape, size = self._graph.types[name].shape, self._graph.types[name].size
        # Nothing moves if there is one channel or one pixel.
        return size if len(shape) > 2 and 1 < shape[1] < size // shape[0] else 0

    def _emit(self, node: Node, wanted: dict[int, Order], out_order: Order | None = None) -> None:
        """Append the node, with its operands and outputs in the given orders of axes.

        `wanted` maps an operand's index to its order, and `out_order` is the outputs' order. Any
        order that is not given is the canonical one.
        """
        inputs = tuple(
            self._in_order(name, wanted.get(index, _canonical(self._rank(name))))
            for index, name in enumerate(node.inputs)
        )
        for name in node.outputs:
            self._set_order(name, out_order or _canonical(self._rank(name)))
        self.nodes.append(replace(node, inputs=inputs))

    def _rank(self, name: str) -> int:
        return len(self._graph.types[name].shape)

    def _order(self, name: str) -> Order:
        return self.orders.setdefault(name, _canonical(self._rank(name)))

    def _set_order(self, name: str, order: Order) -> None:
        tensor_type = self._graph.types[name]
        self.orders[name] = order
        self.types[name] = replace(tensor_type, shape=_permuted(tensor_type.shape, order))

    def _in_order(self, name: str, order: Order) -> str:
        """Return the name of the tensor in this order of axes, adding a transposed copy if needed.

        If `order` has more axes than the tensor, leading axes of size 1 are added for broadcasting.
        """
        added = len(order) - self._rank(name)
        if name not in self.orders:  # an input or weight takes the order of its first use
            self._set_order(name, tuple(axis - added for axis in order if axis >= added))
        if self.orders[name] == order:
            return name
        if (name, order) not in self._copies:
            in_order = (*range(added), *(axis + added for axis in self.orders[name]))
            self._copies[name, order] = self._copy(name, tuple(map(in_order.index, order)))
        return self._copies[name, order]

    def _copy(self, name: str, perm: Order) -> str:
        tensor_type = self.types[name]
        copy = self._fresh_name(f"{name}:axes{''.join(map(str, perm))}")
        shape = (1,) * (len(perm) - len(tensor_type.shape)) + tensor_type.shape
        node = _transpose(copy, name, copy, shape, perm)
        if node.op == "Transpose" and shape != tensor_type.shape:
            # Transpose cannot add axes, so reshape to the full rank first.
            aligned = self._copy(name, _canonical(len(perm)))
            node = replace(node, inputs=(aligned,))
        self.types[copy] = replace(tensor_type, shape=_permuted(shape, perm))
        self.nodes.append(node)
        return copy


class _CudnnRewriter(_Rewriter):
    """Moves the spatial nodes that `use_nhwc` accepts to NHWC, and leaves the others in NCHW."""

    def __init__(self, graph: Graph, use_nhwc: Callable[[Node], bool]) -> None:
        super().__init__(graph, moves_images=True)
        self._feeds_spatial = _feeding_spatial(graph, use_nhwc)
        self._use_nhwc = use_nhwc

    def add(self, node: Node) -> None:
        if node.op in SPATIAL and self._use_nhwc(node):
            order = _channels_last(self._rank(node.output))
            wanted = {0: order, 1: order} if node.op in _CONVOLUTIONS else {0: order}
            self._emit(node, wanted, order)
        elif node.op in SPATIAL or node.op == "Gemm":
            # Keep a Gemm's weight as it is. The base class would store it transposed.
            self._emit(node, {})
        else:
            super().add(node)
