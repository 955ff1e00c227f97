"""Sums, and the broadcasts that TensorFlow cannot make or fuses wrongly, or JAX rounds badly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from keras import ops

from samegraph.graph.builder import Tensor
from samegraph.graph.model import Graph, TensorType
from samegraph.graph.shapes import BROADCASTING, Shape, broadcast

from .table import ON_JAX, ON_TENSORFLOW, OPERATORS

MAX_AXES = 5
"""The limit of several of TensorFlow's kernels."""


def _has_too_many_axes(*operands: TensorType) -> bool:
    shapes = {kind.shape for kind in operands if kind.size > 1}
    return ON_TENSORFLOW and len(shapes) > 1 and max(map(len, shapes)) > MAX_AXES


def _at_full_size(op: str, *operands: Tensor) -> Tensor:
    shape = broadcast(*(x.shape for x in operands))
    return operands[0].builder.add(op, *(x.expand(*shape) for x in operands))


for _op in BROADCASTING:
    OPERATORS.rewrite(_op, when=_has_too_many_axes)(partial(_at_full_size, _op))


def widely(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a broadcasting function, in float32 if JAX has half-precision operands.

    XLA would sum the gradient of a half-precision broadcast in that precision, and lose it.
    """
    if not ON_JAX or operands[0].dtype.itemsize != 2:
        return function(*operands)
    return ops.cast(function(*(ops.cast(x, "float32") for x in operands)), operands[0].dtype.name)


def biased(y: Any, b: Any) -> Any:
    """Add a bias, avoiding TensorFlow's `bias_add`, whose gradient the CPU sums in bfloat16."""
    return y + b if ON_TENSORFLOW and y.dtype.name == "bfloat16" else widely(ops.add, y, b)


OPERATORS.register("Mul")(lambda a, b: widely(ops.multiply, a, b))
OPERATORS.register("Sub")(lambda a, b: widely(ops.subtract, a, b))


@OPERATORS.register("Expand")
def expand(x: Any, *, shape: Shape) -> Any:
    if ON_TENSORFLOW and len(shape) > MAX_AXES:  # one axis at a time, whose neighbours merge
        for axis in range(1, len(shape)):
            x = ops.broadcast_to(x, (*shape[:axis], *x.shape[axis:]))
    return widely(partial(ops.broadcast_to, shape=shape), x)


def with_sums_guarded(graph: Graph) -> Graph:
    """Mark the sums of products, which Grappler fuses even if the product must be broadcast."""
    products: set[str] = set()
    nodes = []
    for node in graph.nodes:
        reads = [name in products for name in node.inputs]
        if node.op == "MatMul" or (node.op in ("Mul", "Div", "Reshape") and any(reads)):
            products.add(node.output)
        is_exposed = node.op == "Add" and any(reads)
        nodes.append(replace(node, attributes={"products": reads}) if is_exposed else node)
    return replace(graph, nodes=tuple(nodes))


@OPERATORS.register("Add")
def add(*terms: Any, types: list[TensorType], products: Any = (False, False)) -> Any:
    if not ON_TENSORFLOW:
        return widely(ops.add, *terms)
    shape = types[-1].shape

    def guarded(x: Any, is_product: bool) -> Any:
        if tuple(x.shape) == shape:
            return x
        if is_product:
            return ops.broadcast_to(x, shape)
        # It may be fused as a bias, which has one axis.
        return ops.reshape(x, (-1,)) if set(x.shape[:-1]) == {1} else x

    a, b = map(guarded, terms, products)
    # Keras would take a channels-first bias to a kernel that Grappler fuses as channels-last.
    total = biased(a, b) if len(b.shape) == 1 else a + b
    return total if tuple(total.shape) == shape else ops.reshape(total, shape)
