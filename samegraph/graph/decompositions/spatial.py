"""Convolutions, pools and resizing."""

import itertools
import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.model import Array
from samegraph.graph.padding import Ints, halves, spans
from samegraph.graph.resampling import Method, resampled, taps

from .norms import by_channel
from .table import decomposes

# The values of the canonical Resize's `method` attribute, each in the terms of ONNX's Resize.
RESIZE_METHODS = {
    "nearest": Method("nearest", "asymmetric", "floor"),
    "linear": Method("linear", "half_pixel"),
    "linear_align_corners": Method("linear", "align_corners"),
}


def window_entries(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints) -> list[Tensor]:
    """Return one strided slice for each kernel offset: what all the windows hold at that offset."""
    axes = zip(x.shape[2:], spans(kernel, dilations), strides, dilations, strict=True)
    choices = [
        [range(start, start + size - span + 1, stride) for start in range(0, span, dilation)]
        for size, span, stride, dilation in axes
    ]
    return [x.parts(dict(enumerate(ranges, 2))) for ranges in itertools.product(*choices)]


def window_counts(counted: list[Array], kernel: Ints, strides: Ints, dilations: Ints) -> Array:
    """Count how many positions of each window are flagged.

    `counted` has an array for each padded spatial axis, with 1 at the positions that count towards
    an average and 0 at the others.
    """
    axes = zip(counted, spans(kernel, dilations), strides, dilations, strict=True)
    along = [
        np.lib.stride_tricks.sliding_window_view(flags, span)[::stride, ::dilation].sum(1)
        for flags, span, stride, dilation in axes
    ]
    return np.asarray(reduce(np.multiply.outer, along))[None, None]


@decomposes("MaxPool")
def max_pool(x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints, dilations: Ints = ()) -> Tensor:
    padded = x.pad(*halves(pads), value=float(np.finfo(np.float32).min))
    entries = window_entries(padded, kernel, strides, dilations or (1,) * len(kernel))
    return reduce(lambda a, b: a.apply("Max", b), entries)


@decomposes("AveragePool")
def average_pool(x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool) -> Tensor:
    ones = (1,) * len(kernel)
    area = math.prod(kernel)
    if not any(pads):
        return reduce(operator.add, window_entries(x, kernel, strides, ones)) * (1 / area)
    window = {"kernel": kernel, "strides": strides, "pads": (0,) * len(pads), "count_pads": True}
    means = x.pad(*halves(pads)).apply("AveragePool", **window)
    if count_pads:
        return means
    sides = zip(x.shape[2:], *halves(pads), strict=True)
    counted = [np.pad(np.ones(size), (start, end)) for size, start, end in sides]
    return means * (area / window_counts(counted, kernel, strides, ones))


@decomposes("Conv")
def conv(x: Tensor, w: Tensor, *bias: Tensor, groups: int, filters: int, **window: Any) -> Tensor:
    """Split a grouped convolution into one convolution for each group."""
    if groups == 1:
        raise Unsupported(f"over {x.rank - 2} axes with this window")
    operands = zip(x.split(groups, 1), *(each.split(groups, 0) for each in (w, *bias)), strict=True)
    settings = {"groups": 1, "filters": filters // groups, **window}
    return concat([x.builder.add("Conv", *group, **settings) for group in operands], 1)


def _spread(x: Tensor, axis: int, step: int) -> Tensor:
    """Insert zeros between the entries along one axis, so that they lie `step` apart."""
    if step == 1:
        return x
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    rows = x.reshape(math.prod(before), 1, -1).pad((0, 0), (step - 1, 0))
    return rows.reshape(*before[:-1], -1, *after).part(axis, 0, (before[-1] - 1) * step + 1)


@decomposes("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    *bias: Tensor,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    groups: int,
    filters: int,
) -> Tensor:
    """Insert zeros between the input's elements, then convolve with the mirrored filters."""
    for axis, stride in enumerate(strides, 2):
        x = _spread(x, axis, stride)
        w = w.flip(axis)
    axes = list(zip(spans(kernel, dilations), output_padding, *halves(pads), strict=True))
    x = x.pad(
        [span - 1 - start for span, _, start, _ in axes],
        [span - 1 + more - end for span, more, _, end in axes],
    )
    w = w.reshape(groups, -1, filters // groups, math.prod(kernel)).transpose(0, 2, 1, 3)
    window = {"kernel": kernel, "strides": (1,) * len(kernel), "pads": (0,) * len(pads)}
    settings = {"dilations": dilations, "groups": groups, "filters": filters}
    y = x.apply("Conv", w.reshape(filters, -1, *kernel), **window, **settings)
    return y + by_channel(bias[0], y) if bias else y


@decomposes("Resize")
def resize(x: Tensor, *, sizes: Ints, method: str) -> Tensor:
    for axis, size in enumerate(sizes, 2):
        x = resampled(x, axis, taps(RESIZE_METHODS[method], x.shape[axis], size))
    return x
