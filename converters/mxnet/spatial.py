"""Convolution, pooling and batch norm."""

import numpy as np
from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.padding import Ints, halves

from .table import OPERATORS


def _symmetric(x: Symbol, pads: Ints, value: float) -> tuple[Symbol, Ints]:
    """The input and the one pad per axis that MXNet's operators take."""
    starts, ends = halves(pads)
    if starts == ends:
        return x, starts
    top, left, bottom, right = pads
    widths = (0, 0, 0, 0, top, bottom, left, right)
    return sym.pad(x, mode="constant", pad_width=widths, constant_value=value), (0, 0)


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


@OPERATORS.register("MaxPool")
def max_pool(x: Symbol, *, kernel: Ints, strides: Ints, pads: Ints) -> Symbol:
    x, pad = _symmetric(x, pads, float(np.finfo(np.float32).min))
    return sym.Pooling(x, pool_type="max", kernel=kernel, stride=strides, pad=pad)


@OPERATORS.register("AveragePool")
def average_pool(x: Symbol, *, kernel: Ints, strides: Ints) -> Symbol:
    return sym.Pooling(x, pool_type="avg", kernel=kernel, stride=strides)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Symbol) -> Symbol:
    return sym.Pooling(x, pool_type="avg", kernel=(1, 1), global_pool=True)


@OPERATORS.register("BatchNormalization")
def batch_norm(*operands: Symbol, epsilon: float, momentum: float, training: bool) -> Symbol:
    # The mode is left to `forward`, because `use_global_stats` would turn cuDNN off.
    return sym.BatchNorm(*operands, eps=epsilon, momentum=momentum, fix_gamma=False)
