"""Changes of shape, indexing and reductions."""

import math
from collections.abc import Callable

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array, TensorType
from samegraph.graph.padding import Ints
from samegraph.graph.shapes import REDUCTIONS

from .table import INFERENCE, TRAINING, Call, in_both, unchanged


def _ints(values: Ints | int) -> Array:
    return np.array(values, np.int64)


for _op in ("ArgMax", "Concat", "Gather", "Transpose"):
    in_both(_op)(unchanged(_op))
in_both("Expand")(lambda x, shape: Call("Expand", (x, _ints(shape))))
INFERENCE.register("CumSum")(lambda x, axis: Call("CumSum", (x, _ints(axis))))


INFERENCE.register("TopK")(lambda x, k: Call("TopK", (x, _ints([k])), skipped_outputs=1))


# A shorter transform is left to the matrix product, which rounds less than this kernel.
@INFERENCE.register("RFFT", when=lambda x: x.shape[1] > 2048)
def real_fft(x: str) -> Call:
    return Call("DFT", (x,), {"onesided": 1})


@in_both("Reshape")
def reshape(x: str, *, shape: Ints) -> Call:
    # Without `allowzero`, a size of 0 would mean the input's own.
    return Call("Reshape", (x, _ints(shape)), {"allowzero": 1} if 0 in shape else {})


@INFERENCE.register("GridSample")
def grid_sample(x: str, grid: str, *, align_corners: bool) -> Call:
    return Call("GridSample", (x, grid), {"align_corners": int(align_corners)})


@INFERENCE.rewrite("Scatter")
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    """ScatterND wants its indices as a column."""
    return x.apply("ScatterND", indices.unsqueeze(1), updates, reduction=reduction)


INFERENCE.register("ScatterND")(unchanged("ScatterND"))


def _reduction(op: str) -> Callable[..., Call]:
    return lambda x, axes, keepdims: Call(op, (x, _ints(axes)), {"keepdims": int(keepdims)})


for _op in REDUCTIONS:
    INFERENCE.register(_op)(_reduction(_op))
TRAINING.register("ReduceSum")(_reduction("ReduceSum"))
for _op in ("ReduceMean", "ReduceMax"):
    TRAINING.register(_op)(unchanged(_op))
TRAINING.register("SettledReduceMax")(unchanged("ReduceMax"))
TRAINING.register("ReduceMin", when=lambda x, **_: not x.is_float)(unchanged("ReduceMin"))


@TRAINING.rewrite("ReduceMax", when=lambda x, **_: x.is_float)
def pick_largest(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    """ReduceMax has no gradient. This way the first of several equal values gets all of it."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    width = math.prod(x.shape[axis] for axis in axes)
    rows = x.transpose(*others, *axes).reshape(-1, width)
    indices = rows.apply("ArgMax", axis=1) + np.arange(0, x.size, width)[:, None]
    kept = range(x.rank) if keepdims else others
    shape = (1 if axis in axes else x.shape[axis] for axis in kept)
    return rows.reshape(-1).take(indices, 0).reshape(*shape)


@TRAINING.rewrite("ArgMax", when=lambda x, axis: x.dtype == "int64")
def find_largest(x: Tensor, *, axis: int) -> Tensor:
    is_largest = x.apply("Equal", x.reduce("ReduceMax", [axis]))
    return is_largest.cast("int32").apply("ArgMax", axis=axis)


@in_both("Slice")
def slice_of(x: str, *, starts: Ints, ends: Ints, steps: Ints) -> Call:
    return Call("Slice", (x, *map(_ints, (starts, ends, range(len(starts)), steps))))


@TRAINING.register("Split")
def split(x: str, *, sizes: Ints, axis: int) -> Call:
    return Call("Split", (x, _ints(sizes)), {"axis": axis})


@INFERENCE.register("Pad")
@TRAINING.register("Pad", when=lambda x, mode, **_: mode == "constant")
def pad(x: str, *, pads: Ints, mode: str, value: float, types: list[TensorType]) -> Call:
    return Call("Pad", (x, _ints(pads), np.array(value, types[0].dtype)), {"mode": mode})
