"""Convolution, pooling and resizing."""

import numpy as np
from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from .table import OPERATORS
from .tensors import padded


def _symmetric(x: Symbol, pads: Ints, value: float) -> tuple[Symbol, Ints]:
    """The input and the one pad per axis that MXNet's operators take."""
    starts, ends = halves(pads)
    if starts == ends:
        return x, starts
    return padded(x, pads, value), (0,) * len(starts)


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
) -> Symbol:
    x, pad = _symmetric(x, pads, 0)
    return sym.Convolution(
        x,
        w,
        b,
        kernel=kernel,
        stride=strides,
        pad=pad,
        dilate=dilations,
        num_group=groups,
        num_filter=filters,
        no_bias=b is None,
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
def max_pool(x: Symbol, *, kernel: Ints, strides: Ints, pads: Ints) -> Symbol:
    x, pad = _symmetric(x, pads, float(np.finfo(np.float32).min))
    return sym.Pooling(x, pool_type="max", kernel=kernel, stride=strides, pad=pad)


def _averages_natively(x: TensorType, *, kernel: Ints, pads: Ints, **_: object) -> bool:
    starts, ends = halves(pads)
    return starts == ends and all(pad < size for pad, size in zip(starts, kernel, strict=True))


@OPERATORS.register("AveragePool", when=_averages_natively)
def average_pool(x: Symbol, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool) -> Symbol:
    window = {"kernel": kernel, "stride": strides, "pad": halves(pads)[0]}
    return sym.Pooling(x, pool_type="avg", count_include_pad=count_pads or not any(pads), **window)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Symbol) -> Symbol:
    return sym.Pooling(x, pool_type="avg", kernel=(1, 1), global_pool=True)


def _resizes_natively(x: TensorType, *, sizes: Ints, method: str) -> bool:
    return method != "nearest" or sizes[0] // x.shape[2] == sizes[1] // x.shape[3]


@OPERATORS.register("Resize", when=_resizes_natively)
def resize(x: Symbol, *, sizes: Ints, method: str, types: list[TensorType]) -> Symbol:
    height, width = sizes
    if method == "nearest":
        return sym.UpSampling(x, scale=height // types[0].shape[2], sample_type="nearest")
    aligns = method == "linear_align_corners"
    return sym.contrib.BilinearResize2D(x, height=height, width=width, align_corners=aligns)
