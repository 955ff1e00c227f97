"""Samples images at coordinates that are computed at run time, by gathering their pixels."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from samegraph.graph.builder import Tensor

from .table import decomposes

Tap = tuple[Tensor, Tensor]
"""Along one axis: the position of a pixel that each sample reads, and its weight. Both are floats.
"""
_CUBIC_COEFFICIENT = -0.75


def clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Limit the values to a range, which may be a single point."""
    return x.apply("Max", low).apply("Min", high)


def interpolation_taps(position: Tensor, mode: str) -> list[Tap]:
    """The pixels around each position, which may lie outside the image, with their weights."""
    if mode == "nearest":
        return [(position.apply("Round", offset=0.0), position.builder.constant(1, position.dtype))]
    below = position.apply("Floor")
    after = position - below
    before = position.builder.add("Sub", 1, after)
    if mode == "linear":
        return [(below, before), (below + 1, after)]
    a = _CUBIC_COEFFICIENT
    near = [(d * (a + 2) - (a + 3)) * d * d + 1 for d in (after, before)]
    far = [after * before * d * a for d in (before, after)]
    return [(below - 1, far[0]), (below, near[0]), (below + 1, near[1]), (below + 2, far[1])]


def weighted_pixels(x: Tensor, image: Tensor, taps: Sequence[list[Tap]]) -> Iterator[Tensor]:
    """Yield the weighted pixels for each combination of the axes' taps, with the channels last.

    `image` is the index in the batch of the image that each sample reads.
    """
    pixels = x.move_axis(1, -1).reshape(-1, x.shape[1])
    for combination in itertools.product(*taps):
        row = image
        for size, (position, _) in zip(x.shape[2:], combination, strict=True):
            row = row * size + position.cast("int64")
        weight = reduce(operator.mul, (weight for _, weight in combination))
        yield pixels.take(row, 0) * weight.unsqueeze(-1)


def _inside(tap: Tap, size: int, padding: str, align_corners: bool) -> Tap:
    """Move a tap into the image, as the padding mode defines."""
    position, weight = tap
    if padding == "reflection":
        # With `align_corners` the mirror is at a pixel's centre, and otherwise at its edge.
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        wrapped = position - ((position + 0.5) / period).apply("Floor") * period
        position = wrapped.apply("Min", -wrapped + (period if align_corners else period - 1))
    inside = clamped(position, 0, size - 1)
    if padding == "zeros":
        weight = inside.apply("Equal", position).where(weight, 0)
    return inside, weight


@decomposes("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: bool, mode: str = "linear", padding: str = "zeros"
) -> Tensor:
    batch, channels, *sizes = x.shape
    points = grid.reshape(batch, math.prod(grid.shape[1:-1]), len(sizes))
    taps = []
    for axis, size in enumerate(sizes):
        # The grid lists each point's coordinates from the last axis to the first, from -1 to 1.
        shifted = points.select(2, len(sizes) - 1 - axis) + 1
        position = shifted * ((size - 1) / 2) if align_corners else shifted * (size / 2) - 0.5
        own = interpolation_taps(position, mode)
        taps.append([_inside(tap, size, padding, align_corners) for tap in own])
    image = x.builder.arange(batch).unsqueeze(1)
    total = reduce(operator.add, weighted_pixels(x, image, taps))
    return total.transpose(0, 2, 1).reshape(batch, channels, *grid.shape[1:-1])
