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


@OPERATORS.register("Scatter")
def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str, types: list[TensorType]
) -> Tensor:
    if reduction == "none":
        return x.index_copy(0, indices, updates)
    if reduction == "add":
        return x.index_add(0, indices, updates)
    shape = types[2].shape
    for_each_element = indices.reshape(-1, *[1] * len(shape[1:])).expand(shape)
    name = {"mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(0, for_each_element, updates, name)


@OPERATORS.register("TopK")
def top_k(x: Tensor, *, k: int, types: list[TensorType]) -> Tensor:
    """`torch.topk` orders equal values arbitrarily, and a stable sort is slow for a small `k`."""
    size = types[0].shape[-1]
    if types[0].dtype != "float32" or 4 * k > size:
        return x.argsort(dim=-1, descending=True, stable=True)[..., :k]
    # Make each value a distinct integer: its bits order the values, and its position breaks ties.
    bits = x.detach().float().view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits + 2**31), bits)
    positions = bits.new_ones(size).cumsum(0)
    return (ordered * size - positions).topk(k)[1]


@OPERATORS.register("RFFT")
def real_fft(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.rfft(x.squeeze(2)))


@OPERATORS.register("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: bool) -> Tensor:
    return functional.grid_sample(x, grid, align_corners=align_corners)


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
