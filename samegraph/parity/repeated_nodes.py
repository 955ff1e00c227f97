"""A node just like an earlier one is checked on a corner of its inputs, with all its weights.

The first of its kind has tried the kernel at full size. What can still be wrong is the node's own.
"""

from contextlib import suppress

from samegraph.errors import BadModel
from samegraph.graph.model import Array, Graph, Node, TensorType
from samegraph.graph.padding import spans
from samegraph.graph.shapes import result_type

_SIDE = 8
_SMALL = 2**14
_FIXED = ("Reshape", "Expand", "Slice", "Gather", "Resize", "Pad", "RNN", "GRU", "LSTM")


def checked_types(graph: Graph) -> dict[str, list[TensorType]]:
    """By each node's output: the types at which to check its inputs, and then its outputs."""
    seen, chosen = set(), {}
    for node in graph.nodes:
        whole = [graph.types[name] for name in (*node.inputs, *node.outputs)]
        is_weight = [name in graph.weights for name in node.inputs]
        kind = repr((node.op, node.attributes, whole, is_weight))
        is_twin = kind in seen and node.op not in _FIXED and whole[-1].size > _SMALL
        chosen[node.output] = _smaller(node, whole, is_weight) if is_twin else whole
        seen.add(kind)
    return chosen


def corner(array: Array, kind: TensorType) -> Array:
    return array[tuple(map(slice, kind.shape))] if array.ndim else array


def _smaller(node: Node, whole: list[TensorType], is_weight: list[bool]) -> list[TensorType]:
    kernel = node.attributes.get("kernel", ())
    window = spans(kernel, node.attributes.get("dilations", (1,) * len(kernel)))
    side = max(_SIDE, 2 * max(window, default=0))
    is_image = len(whole[-1].shape) > 3 and node.op != "LayerNormalization"
    for axes in [(-2, -1)] * is_image + [(-2,)]:
        operands = [
            kind if is_stored else _cropped(kind, axes, side)
            for kind, is_stored in zip(whole, is_weight, strict=False)
        ]
        with suppress(BadModel):
            return [*operands, result_type(node.op, operands, node.attributes)]
    return whole


def _cropped(kind: TensorType, axes: tuple[int, ...], side: int) -> TensorType:
    sizes = enumerate(kind.shape, -len(kind.shape))
    return TensorType(tuple(min(x, side) if axis in axes else x for axis, x in sizes), kind.dtype)
