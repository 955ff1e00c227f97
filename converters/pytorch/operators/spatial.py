"""Convolution, pooling and resizing."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from ..table import OPERATORS
from .tensors import padded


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
        x, starts = padded(x, pads), (0,) * len(starts)
    return getattr(functional, f"conv{len(starts)}d")(x, w, b, strides, starts, dilations, groups)


@OPERATORS.register("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    groups: int,
    **_: Any,
) -> Tensor:
    function = getattr(functional, f"conv_transpose{len(strides)}d")
    return function(x, w, b, strides, halves(pads)[0], output_padding, groups, dilations)


def _pool_pads_natively(kernel: Ints, pads: Ints) -> bool:
    starts, ends = halves(pads)
    return starts == ends and all(2 * pad <= size for pad, size in zip(starts, kernel, strict=True))


@OPERATORS.register("MaxPool")
def max_pool(x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints) -> Tensor:
    if not _pool_pads_natively(kernel, pads):
        x, pads = padded(x, pads, -math.inf), (0,) * len(pads)
    return getattr(functional, f"max_pool{len(kernel)}d")(x, kernel, strides, halves(pads)[0])


def _averages_natively(x: TensorType, *, kernel: Ints, pads: Ints, **_: Any) -> bool:
    fits = all(size >= span for size, span in zip(x.shape[2:], kernel, strict=True))
    return _pool_pads_natively(kernel, pads) and (fits or len(kernel) == 2)


@OPERATORS.register("AveragePool", when=_averages_natively)
def average_pool(x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool) -> Tensor:
    function = getattr(functional, f"avg_pool{len(kernel)}d")
    return function(x, kernel, strides, halves(pads)[0], False, count_pads)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(x, 1)


@OPERATORS.register("Resize")
def resize(x: Tensor, *, sizes: Ints, method: str) -> Tensor:
    if method == "nearest":
        return functional.interpolate(x, sizes, mode="nearest-exact")
    return functional.interpolate(x, sizes, mode="bilinear", align_corners=method != "linear")
