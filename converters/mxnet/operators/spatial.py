"""Convolution, pooling and resizing."""

from typing import Any

import numpy as np
from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from ..table import OPERATORS
from .tensors import padded


def is_even(pads: Ints) -> bool:
    """Whether each axis has the same pad at both ends, as MXNet's operators require."""
    starts, ends = halves(pads)
    return starts == ends


@OPERATORS.rewrite("Conv", when=lambda *_, pads, **__: not is_even(pads))
def pad_first(x: Tensor, *weights: Tensor, pads: Ints, **window: Any) -> Tensor:
    return x.pad(*halves(pads)).apply("Conv", *weights, pads=(0,) * len(pads), **window)


@OPERATORS.register("Conv")
def conv(
    x: Symbol,
    w: Symbol,
    b: Symbol | None = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    groups: int,
    filters: int,
    layout: str | None = None,
) -> Symbol:
    return sym.Convolution(
        x,
        w,
        b,
        kernel=kernel,
        stride=strides,
        pad=halves(pads)[0],
        dilate=dilations,
        num_group=groups,
        num_filter=filters,
        no_bias=b is None,
        layout=layout,
    )


@OPERATORS.register(
    "ConvTranspose", when=lambda *_, dilations, **__: len(dilations) == 2 or max(dilations) == 1
)
def conv_transpose(
    x: Symbol,
    w: Symbol,
    b: Symbol | None = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    groups: int,
    filters: int,
) -> Symbol:
    return sym.Deconvolution(
        x,
        w,
        b,
        kernel=kernel,
        stride=strides,
        pad=halves(pads)[0],
        dilate=dilations,
        adj=output_padding,
        num_group=groups,
        num_filter=filters,
        no_bias=b is None,
    )


@OPERATORS.register("MaxPool")
def max_pool(
    x: Symbol,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    rounds_up: bool = False,
    layout: str | None = None,
) -> Symbol:
    if not is_even(pads):
        x, pads = padded(x, pads, float(np.finfo(np.float32).min)), (0,) * len(pads)
    window = {"kernel": kernel, "stride": strides, "pad": halves(pads)[0], "layout": layout}
    convention = "full" if rounds_up else "valid"
    return sym.Pooling(x, pool_type="max", pooling_convention=convention, **window)


def _averages_natively(x: TensorType, *, kernel: Ints, pads: Ints, **_: object) -> bool:
    return is_even(pads) and all(pad < size for pad, size in zip(pads, kernel, strict=False))


@OPERATORS.register("AveragePool", when=_averages_natively)
def average_pool(
    x: Symbol,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    count_pads: bool,
    layout: str | None = None,
) -> Symbol:
    window = {"kernel": kernel, "stride": strides, "pad": halves(pads)[0], "layout": layout}
    return sym.Pooling(x, pool_type="avg", count_include_pad=count_pads or not any(pads), **window)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Symbol, *, layout: str | None = None) -> Symbol:
    return sym.Pooling(x, pool_type="avg", kernel=(1, 1), global_pool=True, layout=layout)


def _resizes_natively(x: TensorType, *, sizes: Ints, method: str) -> bool:
    return method != "nearest" or sizes[0] // x.shape[2] == sizes[1] // x.shape[3]


@OPERATORS.register("Resize", when=_resizes_natively)
def resize(x: Symbol, *, sizes: Ints, method: str, types: list[TensorType]) -> Symbol:
    height, width = sizes
    if method == "nearest":
        return sym.UpSampling(x, scale=height // types[0].shape[2], sample_type="nearest")
    aligns = method == "linear_align_corners"
    return sym.contrib.BilinearResize2D(x, height=height, width=width, align_corners=aligns)
