"""Shrinks the check of a node that repeats an earlier one's operator, attributes and shapes.

The first such node tests the kernel at full size. A later one can only have a fault of its own,
such as a wrong weight, so it is checked with all its weights but on cropped inputs.
"""

from contextlib import suppress

from samegraph.errors import BadModel
from samegraph.graph.model import Array, Graph, Node, TensorType
from samegraph.graph.padding import spans
from samegraph.graph.shapes import result_type

# The length that an axis is cropped to, unless the node's window needs more.
_SIDE = 8
# A node whose output has at most this many elements is not cropped.
_SMALL = 2**14
# Operators whose attributes, indices or states may not fit a cropped input.
_UNCROPPED = (
    *("Reshape", "Expand", "Slice", "Gather", "Scatter", "Resize", "Pad", "GridSample", "RFFT"),
    *("RNN", "GRU", "LSTM", "Attention", "CachedAttention"),
)


def checked_types(graph: Graph) -> dict[str, list[TensorType]]:
    """Choose the types at which to check each node: full size, or cropped for a repeated node.

    Maps the name of a node's output to the types of the node's inputs, followed by its outputs.
    """
    seen, chosen = set(), {}
    for node in graph.nodes:
        full = [graph.types[name] for name in (*node.inputs, *node.outputs)]
        is_weight = [name in graph.weights for name in node.inputs]
        signature = repr((node.op, node.attributes, full, is_weight))
        shrinks = signature in seen and node.op not in _UNCROPPED and full[-1].size > _SMALL
        chosen[node.output] = _smaller(node, full, is_weight) if shrinks else full
        seen.add(signature)
    return chosen


def cropped(array: Array, kind: TensorType) -> Array:
    """The start of the array along each axis, in the shape of `kind`."""
    # Copy it, since a view would keep the whole array in memory.
    return array if array.shape == kind.shape else array[tuple(map(slice, kind.shape))].copy()


def _smaller(node: Node, full: list[TensorType], is_weight: list[bool]) -> list[TensorType]:
    """Return the node's types with cropped activations, or `full` if no crop suits the operator."""
    kernel = node.attributes.get("kernel", ())
    window = spans(kernel, node.attributes.get("dilations", (1,) * len(kernel)))
    side = max(_SIDE, 2 * max(window, default=0))
    # Crop an image's height and width, or only its height if the operands do not then fit. For any
    # other tensor, crop the last axis but one, since the last holds the features.
    is_image = len(full[-1].shape) > 3 and node.op != "LayerNormalization"
    axes_to_try = [(-2, -1), (-2,)] if is_image else [(-2,)]
    for axes in axes_to_try:
        operands = [
            kind if is_stored else _cropped_type(kind, axes, side)
            for kind, is_stored in zip(full, is_weight, strict=False)
        ]
        with suppress(BadModel):
            return [*operands, result_type(node.op, operands, node.attributes)]
    return full


def _cropped_type(kind: TensorType, axes: tuple[int, ...], side: int) -> TensorType:
    sizes = enumerate(kind.shape, -len(kind.shape))
    return TensorType(tuple(min(x, side) if axis in axes else x for axis, x in sizes), kind.dtype)
