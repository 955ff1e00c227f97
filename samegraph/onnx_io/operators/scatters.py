"""Operators that write values to given positions."""

import math

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.padding import Ints, halves, spans

from .indexing import element_offsets, non_negative, strides_of
from .table import reads


def _scattered(x: Tensor, rows: Tensor, updates: Tensor, width: Ints, reduction: str) -> Tensor:
    """Write `updates` to these `rows` of `x`, where both are seen as rows of the shape `width`."""
    if reduction not in ("none", "add", "mul", "max", "min"):
        raise Unsupported(f"the reduction {reduction} is not supported")
    if not rows.size:
        return x
    old, new = x.reshape(-1, *width), updates.reshape(rows.size, *width)
    if not rows.is_constant or reduction != "none":
        # Not every framework scatters booleans.
        dtype = "int32" if x.dtype == "bool" else x.dtype
        y = old.cast(dtype).apply("Scatter", rows.reshape(-1), new.cast(dtype), reduction=reduction)
        return y.cast(x.dtype).reshape(*x.shape)
    # With fixed positions, a gather from the old and the new rows does it, on every backend.
    x.builder.spend(old.shape[0])
    sources = np.arange(old.shape[0])
    sources[rows.ints()] = old.shape[0] + np.arange(rows.size)
    return concat([old, new], 0).take(sources, 0).reshape(*x.shape)


@reads("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    indexed, width = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    steps = non_negative(indices, np.array(indexed)) * strides_of(indexed)
    return _scattered(x, steps.reduce("ReduceSum", [-1]), updates, width, reduction)


@reads("Scatter")
@reads("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, element_offsets(x, indices, x.axis(axis)), updates, (), reduction)


@reads("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis, builder = cache.axis(axis), cache.builder
    batch, length = cache.shape[0], cache.shape[axis]
    positions = builder.arange(update.shape[axis])
    if starts:
        positions = positions + starts.reshape(batch, 1, 1)
    if mode == "circular":
        positions = positions - positions / length * length
    firsts = builder.arange(math.prod(cache.shape[:axis])).reshape(batch, -1, 1) * length
    return _scattered(cache, firsts + positions, update, cache.shape[axis + 1 :], "none")


@reads("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = len(kernel_shape)
    padding = np.sum(halves(pads or (0,) * 2 * axes), 0)
    sizes = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - padding
    shape = output_shape.ints() if output_shape else [*x.shape[:2], *sizes.tolist()]
    return _scattered(x.builder.full(shape, 0, x.dtype), indices, x, (), "none")


@reads("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Add up overlapping blocks, whose values have the axes (batch, channel and offset, block)."""
    sizes, block = image_shape.ints(), block_shape.ints()
    ones = (1,) * len(sizes)
    starts, ends = halves(pads or (0,) * 2 * len(sizes))
    padded = [sum(each) for each in zip(sizes, starts, ends, strict=True)]
    x.builder.spend(max(math.prod(padded), math.prod(block) * x.shape[2]))
    pixels = np.arange(math.prod(padded)).reshape(padded)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, spans(block, dilations or ones))
    steps = (*(strides or ones), *(dilations or ones))
    written = windows[tuple(slice(None, None, step) for step in steps)]
    rows = x.builder.constant(written.reshape(x.shape[2], -1).T, "int64")
    updates = x.reshape(-1, rows.size).transpose(1, 0)
    zeros = x.builder.full((pixels.size, updates.shape[1]), 0, x.dtype)
    sums = _scattered(zeros, rows, updates, updates.shape[1:], "add").transpose(1, 0)
    return sums.reshape(x.shape[0], -1, *padded).pad([-n for n in starts], [-n for n in ends])
