"""Changes of shape, indexing and reductions."""

from collections.abc import Callable

import numpy as np

from samegraph.graph.model import Array, TensorType
from samegraph.graph.padding import Ints
from samegraph.graph.shapes import REDUCTIONS

from .table import INFERENCE, TRAINING, Call, in_both, unchanged


def _ints(values: Ints | int) -> Array:
    return np.array(values, np.int64)


for _op in ("ArgMax", "Concat", "Gather", "Transpose"):
    in_both(_op)(unchanged(_op))
in_both("Reshape")(lambda x, shape: Call("Reshape", (x, _ints(shape))))
in_both("Expand")(lambda x, shape: Call("Expand", (x, _ints(shape))))
INFERENCE.register("CumSum")(lambda x, axis: Call("CumSum", (x, _ints(axis))))


def _reduction(op: str) -> Callable[..., Call]:
    return lambda x, axes, keepdims: Call(op, (x, _ints(axes)), {"keepdims": int(keepdims)})


for _op in REDUCTIONS:
    INFERENCE.register(_op)(_reduction(_op))
TRAINING.register("ReduceSum")(_reduction("ReduceSum"))


@in_both("Slice")
def slice_of(x: str, *, starts: Ints, ends: Ints, steps: Ints) -> Call:
    return Call("Slice", (x, *map(_ints, (starts, ends, range(len(starts)), steps))))


@INFERENCE.register("Pad")
def pad(x: str, *, pads: Ints, mode: str, value: float, types: list[TensorType]) -> Call:
    return Call("Pad", (x, _ints(pads), np.array(value, types[0].dtype)), {"mode": mode})
