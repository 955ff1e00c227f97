"""Operators on more axes than MXNet's kernels take, as steps that each handle one axis."""

import math
from collections.abc import Callable
from typing import Any

from samegraph.graph.builder import Tensor, concat
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints
from samegraph.graph.shapes import BROADCASTING, broadcast

from ..storage import MAX_STORED_AXES
from ..table import OPERATORS

_MAX_AXES = 5


def _is_deep(*operands: TensorType, **_: Any) -> bool:
    return any(len(kind.shape) > _MAX_AXES for kind in operands)


def _around(x: Tensor, axis: int) -> Tensor:
    """Reshape to three axes, with this one in the middle."""
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)


def _restored(y: Tensor, x: Tensor, axis: int) -> Tensor:
    return y.reshape(*x.shape[:axis], y.shape[1], *x.shape[axis + 1 :])


@OPERATORS.rewrite("Slice", when=_is_deep)
def slice_of(x: Tensor, *, starts: Ints, ends: Ints, steps: Ints) -> Tensor:
    for axis, bounds in enumerate(zip(starts, ends, steps, strict=True)):
        if len(range(*bounds)) < x.shape[axis]:
            x = _restored(_around(x, axis).part(1, *bounds), x, axis)
    return x


@OPERATORS.rewrite("Expand", when=_is_deep)
def expand(x: Tensor, *, shape: Ints) -> Tensor:
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            flat = _around(x, axis)
            x = _restored(flat.expand(flat.shape[0], size, flat.shape[2]), x, axis)
    return x


@OPERATORS.rewrite("Concat", when=_is_deep)
def joined(*parts: Tensor, axis: int) -> Tensor:
    return _restored(concat([_around(part, axis) for part in parts], 1), parts[0], axis)


@OPERATORS.rewrite("Transpose", when=lambda x, perm: len(perm) > MAX_STORED_AXES)
def transpose(x: Tensor, *, perm: Ints) -> Tensor:
    """Each axis in turn moves to the end."""
    order = list(range(x.rank))
    y = x
    for axis in perm:
        before = math.prod(x.shape[other] for other in order[: order.index(axis)])
        y = y.reshape(before, x.shape[axis], -1).transpose(0, 2, 1)
        order.append(order.pop(order.index(axis)))
    return y.reshape(*(x.shape[axis] for axis in perm))


@OPERATORS.rewrite("MatMul", when=_is_deep)
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    left, right = (x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return left.apply("MatMul", right).reshape(*batch, a.shape[-2], b.shape[-1])


@OPERATORS.rewrite("Gather", when=lambda x, at, axis: len(x.shape + at.shape) > MAX_STORED_AXES)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    taken = _around(x, axis).take(indices.reshape(-1), 1)
    return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


@OPERATORS.rewrite("LayerNormalization", when=_is_deep)
def layer_norm(x: Tensor, *weights: Tensor, epsilon: float) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows.apply("LayerNormalization", *weights, epsilon=epsilon).reshape(*x.shape)


def _along_axis(op: str) -> Callable[..., Tensor]:
    return lambda x, axis: _restored(_around(x, axis).apply(op, axis=1), x, axis)


def _reduction(op: str) -> Callable[..., Tensor]:
    def by_axis(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
        for axis in axes:
            x = _restored(_around(x, axis).reduce(op, [1]), x, axis)
        return x.reshape(*(n for axis, n in enumerate(x.shape) if keepdims or axis not in axes))

    return by_axis


def _broadcasting(op: str) -> Callable[..., Tensor]:
    def flattened(*operands: Tensor) -> Tensor:
        shape = broadcast(*(x.shape for x in operands))
        first, *rest = (x.expand(*shape).reshape(-1) for x in operands)
        return first.apply(op, *rest).reshape(*shape)

    return flattened


for _op in ("ArgMax", "CumSum", "LogSoftmax", "Softmax"):
    OPERATORS.rewrite(_op, when=_is_deep)(_along_axis(_op))
for _op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"):
    OPERATORS.rewrite(_op, when=_is_deep)(_reduction(_op))
for _op in BROADCASTING:
    OPERATORS.rewrite(_op, when=_is_deep)(_broadcasting(_op))
