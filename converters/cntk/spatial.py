"""Convolutions, pools and norms."""

import math
from typing import Any

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves, used_pads

from ..retired import LOWEST, is_image, padded_apart
from .calls import Tensor
from .table import OPERATORS

_MAX, _AVERAGE = 0, 1


def _auto_padding(sizes: Ints, kernel: Ints, strides: Ints, pads: Ints) -> list[bool] | None:
    """Return CNTK's padding flag for each axis, or None if no flags give these pads.

    CNTK pads an axis not at all, or so as to centre one window on every stride.
    """
    flags = []
    axes = zip(
        sizes, kernel, strides, *halves(used_pads(sizes, kernel, strides, pads)), strict=True
    )
    for size, span, stride, start, end in axes:
        is_covered = (size + start + end - span) // stride == (size - 1) // stride
        is_centred = start == (span - 1) // 2 - (size - 1) % stride // 2
        if (start or end) and not (is_covered and is_centred and size >= span):
            return None
        flags.append(bool(start or end))
    return flags


def _pads_otherwise(
    x: TensorType, *_: Any, kernel: Ints, strides: Ints, pads: Ints, **__: Any
) -> bool:
    return _auto_padding(x.shape[2:], kernel, strides, pads) is None


OPERATORS.rewrite("Conv", when=_pads_otherwise)(padded_apart("Conv"))


def _is_plain(x: TensorType, *_: Any, dilations: Ints, groups: int, **__: Any) -> bool:
    """Whether CNTK has this convolution. On the CPU it cannot dilate."""
    return is_image(x) and max(dilations) == 1 and groups == 1


@OPERATORS.register("Conv", when=_is_plain)
def conv(
    x: Tensor,
    w: Tensor,
    *bias: Tensor,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    types: list[TensorType],
    **_: Any,
) -> Tensor:
    x = x.batched()
    padding = _auto_padding(x.shape[2:], kernel, strides, pads) or []
    window = {"strides": (x.shape[1], *strides), "auto_padding": [False, *padding]}
    y = x.made("convolution", w.whole(), x, shape=types[-1].shape, **window)
    return y.apply("plus", bias[0].whole().reshape((y.shape[1], 1, 1))) if bias else y


def _rounds_up(sizes: Ints, kernel: Ints, strides: Ints, pads: Ints) -> bool:
    axes = zip(sizes, kernel, strides, *halves(pads), strict=True)
    return all(
        start == 0 and (size + end - span) // stride == -(-(size - span) // stride) and size >= span
        for size, span, stride, start, end in axes
    )


def _pools_otherwise(x: TensorType, **window: Any) -> bool:
    return _pads_otherwise(x, **window) and not _rounds_up(x.shape[2:], **window)


OPERATORS.rewrite("MaxPool", when=_pools_otherwise)(padded_apart("MaxPool", LOWEST))


@OPERATORS.register("MaxPool", when=is_image)
def max_pool(
    x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints, types: list[TensorType]
) -> Tensor:
    padding = _auto_padding(x.shape[2:], kernel, strides, pads)
    edges = {"ceil_out_dim": True} if padding is None else {"auto_padding": [False, *padding]}
    return x.batched().apply("pooling", _MAX, kernel, strides, shape=types[-1].shape, **edges)


@OPERATORS.register(
    "AveragePool", when=lambda x, **rest: is_image(x) and not _pads_otherwise(x, **rest)
)
def average_pool(
    x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool, types: list[TensorType]
) -> Tensor:
    padding = [False, *(_auto_padding(x.shape[2:], kernel, strides, pads) or ())]
    return x.batched().apply(
        "pooling", _AVERAGE, kernel, strides, padding, include_pad=count_pads, shape=types[-1].shape
    )


@OPERATORS.register("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.batched().apply("pooling", _AVERAGE, x.shape[2:], shape=(*x.shape[:2], 1, 1))


@OPERATORS.register("BatchNormalization", when=lambda *_, momentum, **__: 0 < momentum < 1)
def batch_norm(
    x: Tensor, *weights: Tensor, epsilon: float, momentum: float, training: bool
) -> Tensor:
    # CNTK's statistics decay by the sample, and start afresh while they have counted none.
    settings = {"normalization_time_constant": -x.shape[0] / math.log(momentum), "epsilon": epsilon}
    counted = x.made("constant", 1.0)
    operands = (weight.whole() for weight in weights)
    return x.batched().apply(
        "batch_normalization", *operands, True, running_count=counted, **settings
    )


@OPERATORS.register("LRN", when=lambda _, *, size, **__: size % 2)
def local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    return x.batched().apply("local_response_normalization", size // 2, bias, alpha, beta)
