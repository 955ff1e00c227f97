"""Changes of shape, indexing and reductions."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from ..table import OPERATORS

OPERATORS.register("Reshape")(lambda x, shape: x.reshape(shape))
OPERATORS.register("Expand")(lambda x, shape: x.expand(shape))
OPERATORS.register("Transpose")(lambda x, perm: x.permute(perm))
OPERATORS.register("Concat")(lambda *parts, axis: torch.cat(parts, axis))
OPERATORS.register("ArgMax")(lambda x, axis: x.argmax(axis, keepdim=True))
OPERATORS.register("ReduceMean")(lambda x, axes, keepdims: x.mean(axes, keepdims))
OPERATORS.register("ReduceMax")(lambda x, axes, keepdims: x.amax(axes, keepdims))
OPERATORS.register("ReduceMin")(lambda x, axes, keepdims: x.amin(axes, keepdims))


def _own_type(kind: TensorType) -> torch.dtype | None:
    """The dtype to ask of an integer sum, since PyTorch would widen a sum of int32."""
    return None if kind.is_float else getattr(torch, kind.dtype)


@OPERATORS.register("ReduceSum")
def reduce_sum(x: Tensor, *, axes: Ints, keepdims: bool, types: list[TensorType]) -> Tensor:
    return x.sum(axes, keepdims, dtype=_own_type(types[0]))


@OPERATORS.register("CumSum")
def cumulative_sum(x: Tensor, *, axis: int, types: list[TensorType]) -> Tensor:
    return x.cumsum(axis, dtype=_own_type(types[0]))


@OPERATORS.register("Slice")
def slice_of(x: Tensor, *, starts: Ints, ends: Ints, steps: Ints) -> Tensor:
    return x[tuple(map(slice, starts, ends, steps))]


@OPERATORS.register("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int, types: list[TensorType]) -> Tensor:
    positions = indices.reshape(-1) % types[0].shape[axis]
    return x.index_select(axis, positions).reshape(types[-1].shape)


def padded(x: Tensor, pads: Ints, value: float = 0, mode: str = "constant") -> Tensor:
    widths = [width for pair in reversed(list(zip(*halves(pads), strict=True))) for width in pair]
    return functional.pad(x, widths, mode, value)


def _pads_natively(x: TensorType, *, pads: Ints, mode: str, value: float) -> bool:
    if mode == "constant":
        return not math.isnan(value)
    widest = list(map(max, *halves(pads)))
    fits = all(width < size for width, size in zip(widest, x.shape, strict=True))
    return x.is_float and fits and len(widest) in (3, 4, 5) and not any(widest[:2])


@OPERATORS.register("Pad", when=_pads_natively)
def pad(x: Tensor, *, pads: Ints, mode: str, value: float) -> Tensor:
    if mode == "constant":
        return padded(x, pads, value)
    starts, ends = halves(pads)
    name = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
    return padded(x, starts[2:] + ends[2:], mode=name)
