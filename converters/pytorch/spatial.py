"""Convolution, pooling and batch norm."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from samegraph.graph.padding import Ints, halves

from .table import OPERATORS


def _padded(x: Tensor, pads: Ints, value: float) -> Tensor:
    top, left, bottom, right = pads
    return functional.pad(x, (left, right, top, bottom), value=value)


@OPERATORS.register("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    groups: int,
    **_: Any,
) -> Tensor:
    starts, ends = halves(pads)
    if starts != ends:
        x, starts = _padded(x, pads, 0), (0, 0)
    return functional.conv2d(x, w, b, strides, starts, dilations, groups)


@OPERATORS.register("MaxPool")
def max_pool(x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints) -> Tensor:
    starts, ends = halves(pads)
    if starts != ends or any(2 * pad > size for pad, size in zip(starts, kernel, strict=True)):
        x, starts = _padded(x, pads, -math.inf), (0, 0)
    return functional.max_pool2d(x, kernel, strides, starts)


@OPERATORS.register("AveragePool")
def average_pool(x: Tensor, *, kernel: Ints, strides: Ints) -> Tensor:
    return functional.avg_pool2d(x, kernel, strides)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(x, 1)


@OPERATORS.register("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training: bool,
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, shift, training, 1 - momentum, epsilon)
