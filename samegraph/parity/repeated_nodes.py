"""Shrinks the check of a node that repeats an earlier one's operator, attributes and shapes.

The first such node tests the kernel at full size. A repeat can then only have a fault of its own,
such as a wrong weight, so it is checked on cropped inputs, with all its weights.
"""

from contextlib import suppress

from samegraph.errors import BadModel
from samegraph.graph.model import Array, Graph, Node, TensorType
from samegraph.graph.padding import spans
from samegraph.graph.shapes import result_type

_SIDE = 8
_SMALL = 2**14
_UNCROPPED = ("Reshape", "Expand", "Slice", "Gather", "Resize", "Pad", "RNN", "GRU", "LSTM")


def checked_types(graph: Graph) -> dict[str, list[TensorType]]:
    """Choose the shapes at which each node is checked.

    Maps the name of each node's output to the types of its inputs, followed by those of its
    outputs.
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
    return array[tuple(map(slice, kind.shape))] if array.ndim else array


def _smaller(node: Node, full: list[TensorType], is_weight: list[bool]) -> list[TensorType]:
    kernel = node.attributes.get("kernel", ())
    window = spans(kernel, node.attributes.get("dilations", (1,) * len(kernel)))
    side = max(_SIDE, 2 * max(window, default=0))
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
