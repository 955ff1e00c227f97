"""The broadcasts that the kernels do not take, and those that Grappler fuses wrongly."""

import itertools
from functools import partial

import tensorflow as tf

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import BROADCASTING, Shape, broadcast

from ..table import OPERATORS


def _is_too_intricate(*operands: TensorType) -> bool:
    """Whether a broadcast has over five axes, once neighbours that broadcast alike are merged."""
    columns = itertools.zip_longest(*(kind.shape[::-1] for kind in operands), fillvalue=1)
    patterns = ([size == 1 for size in column] for column in columns if max(column) > 1)
    return len(list(itertools.groupby(patterns))) > 5


@OPERATORS.rewrite("Expand", when=lambda x, shape: _is_too_intricate(x, TensorType(shape)))
def expand_by_axis(x: Tensor, *, shape: Shape) -> Tensor:
    for done in range(1, x.rank + 1):
        x = x.expand(*shape[:done], *x.shape[done:])
    return x


def _expanded_first(op: str, *operands: Tensor) -> Tensor:
    shape = broadcast(*(x.shape for x in operands))
    first, *rest = (x.expand(*shape) for x in operands)
    return first.apply(op, *rest)


for _op in BROADCASTING:
    OPERATORS.rewrite(_op, when=_is_too_intricate)(partial(_expanded_first, _op))


@OPERATORS.register("Add")
def add(a: tf.Tensor, b: tf.Tensor, *, types: list[TensorType]) -> tf.Tensor:
    shape = types[-1].shape
    total = tf.add(_safe_to_fuse(a, b, shape), _safe_to_fuse(b, a, shape))
    return total if total.shape == shape else tf.reshape(total, shape)


def _safe_to_fuse(x: tf.Tensor, other: tf.Tensor, shape: Shape) -> tf.Tensor:
    if x.shape != shape and _is_batched_product(x):
        return tf.broadcast_to(x, shape)  # fused, the sum would keep the product's shape
    if set(x.shape[:-1]) == {1} and len(other.shape) > 1:
        return tf.reshape(x, x.shape[-1:])  # it may become a bias, which must have one axis
    return x


def _is_batched_product(x: tf.Tensor, depth: int = 3) -> bool:
    """Whether the tensor is a batched matrix product, or a multiple of one."""
    if not depth or not tf.is_symbolic_tensor(x):
        return False
    if x.op.type in ("Mul", "RealDiv", "Reshape"):
        return any(_is_batched_product(operand, depth - 1) for operand in x.op.inputs)
    return bool(x.op.type.startswith("BatchMatMul"))
