"""Slices, gathers and padding."""

import itertools
import math

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array
from samegraph.graph.padding import Ints, halves

from .table import listed, reads


@reads("Slice")
def slice_of(
    x: Tensor,
    given_starts: Tensor | None = None,
    given_ends: Tensor | None = None,
    given_axes: Tensor | None = None,
    given_steps: Tensor | None = None,
    *,
    starts: Ints | None = None,
    ends: Ints | None = None,
    axes: Ints | None = None,
) -> Tensor:
    firsts, lasts = listed(given_starts, starts) or [], listed(given_ends, ends) or []
    chosen = map(x.axis, listed(given_axes, axes) or range(len(firsts)))
    steps = listed(given_steps, None) or [1] * len(firsts)
    ranges, reversed_axes = {}, []
    for axis, first, last, step in zip(chosen, firsts, lasts, steps, strict=True):
        size = x.shape[axis]
        kept = range(size)[max(first, -size) : last : step]
        ranges[axis] = kept if step > 0 else kept[::-1]
        if step < 0:
            reversed_axes.append(axis)
    x = x.parts(ranges)
    for axis in reversed_axes:
        x = x.flip(axis)
    return x


@reads("Split")
def split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Ints | None = None,
    num_outputs: int = 0,
    output_count: int,
) -> list[Tensor]:
    axis = x.axis(axis)
    size = x.shape[axis]
    sizes = listed(given, split)
    if sizes and sum(sizes) != size:
        raise BadModel(f"its parts add up to {sum(sizes)}, and the axis holds {size}")
    ends = itertools.accumulate(sizes or [-(-size // output_count)] * output_count, initial=0)
    return [x.part(axis, start, min(end, size)) for start, end in itertools.pairwise(ends)]


@reads("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    if not indices.is_constant:
        return x.take(indices.cast("int64"), axis)
    positions = non_negative(indices, x.shape[axis]).static()
    if positions.size != 1:
        return x.take(positions, axis)
    # Turn a single constant index into a slice.
    only = x.part(axis, positions.item(), positions.item() + 1)
    return only.reshape(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])


def non_negative(indices: Tensor, sizes: int | Array) -> Tensor:
    """Convert indices that count from the end of an axis into ones that count from its start."""
    indices = indices.cast("int64")
    if indices.is_constant and ((indices.static() >= sizes) | (indices.static() < -sizes)).any():
        raise BadModel(f"an index lies outside an axis of size {np.min(sizes)}")
    return indices.apply("Less", 0).where(indices + sizes, indices)


def strides_of(shape: Ints) -> Array:
    """The distance between neighbours along each axis, in elements."""
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


@reads("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    batches, indexed = x.shape[:batch_dims], x.shape[batch_dims:end]
    steps = non_negative(indices, np.array(indexed)) * strides_of(indexed)
    rows = steps.reduce("ReduceSum", [-1], keepdims=False)
    if batches:
        firsts = np.arange(math.prod(batches)) * math.prod(indexed)
        rows = rows + firsts.reshape(*batches, *(1,) * (rows.rank - batch_dims))
    return x.reshape(-1, *x.shape[end:]).take(rows, 0)


@reads("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.reshape(x.size).take(element_offsets(x, indices, x.axis(axis)), 0)


def element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Turn indices along one axis, one for each position on the others, into offsets in `x`."""
    strides = strides_of(x.shape)
    offsets = non_negative(indices, x.shape[axis]) * int(strides[axis])
    for other, grid in enumerate(np.indices(indices.shape, sparse=True)):
        if other != axis:
            offsets = offsets + grid * strides[other]
    return offsets


@reads("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = (x.builder.constant(np.arange(size), "int64") for size in x.shape[-2:])
    diagonal = rows.reshape(x.shape[-2], 1) + (0 if k is None else k.reshape())
    low, high = (diagonal, columns) if upper else (columns, diagonal)
    return low.apply("LessOrEqual", high).where(x, 0)


@reads("Pad")
def pad(
    x: Tensor,
    given: Tensor | None = None,
    filling: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Ints | None = None,
    value: float = 0.0,
) -> Tensor:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise Unsupported(f"the mode {mode} is not supported")
    starts, ends = [0] * x.rank, [0] * x.rank
    chosen = map(x.axis, listed(axes, None) or range(x.rank))
    for axis, start, end in zip(chosen, *halves(listed(given, pads) or []), strict=True):
        starts[axis], ends[axis] = start, end
        if mode == "reflect" and max(start, end) >= max(x.shape[axis], 1):
            raise BadModel(f"an axis of {x.shape[axis]} is too short to reflect {max(start, end)}")
    if filling is not None and filling.size:
        value = filling.static().item()
    if x.dtype == "bool":  # not every framework pads booleans
        return x.cast("int32").pad(starts, ends, int(value), mode).cast("bool")
    return x.pad(starts, ends, value if mode == "constant" else 0.0, mode)
