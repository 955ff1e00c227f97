"""Convolutions, on channels-last images and filters whose window comes first."""

from typing import Any

import numpy as np
import tensorflow as tf

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves, spans
from samegraph.graph.sketch import Tensor

from .table import OPERATORS
from .windows import padding_of, with_named_padding


def _biased(y: tf.Tensor, b: tf.Tensor | None) -> tf.Tensor:
    return y if b is None else tf.nn.bias_add(y, b)


def _confuses_conv3d(*_: TensorType, dilations: Ints, **__: Any) -> bool:
    """Its shape inference swaps the dilations of the last two axes."""
    return len(dilations) == 3 and dilations[1] != dilations[2]


@OPERATORS.rewrite("Conv", when=_confuses_conv3d)
def undilated(
    x: Tensor, w: Tensor, *bias: Tensor, kernel: Ints, dilations: Ints, **rest: Any
) -> Tensor:
    """The filters get zeros in their gaps."""
    window, w = spans(kernel, dilations), w.pad((0, 0, 0), (1, 1, 1))
    for axis, (span, step) in enumerate(zip(window, dilations, strict=True), 2):
        places = np.arange(span)
        w = w.take(np.where(places % step, -1, places // step), axis)
    return x.apply("Conv", w, *bias, kernel=window, dilations=(1, 1, 1), **rest)


@OPERATORS.register("Conv", when=lambda *_, kernel, groups, **__: len(kernel) == 2 or groups == 1)
def conv(
    x: tf.Tensor,
    w: tf.Tensor,
    b: tf.Tensor | None = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    groups: int,
    **_: Any,
) -> tf.Tensor:
    window = spans(kernel, dilations)
    padding = padding_of(x.shape[1:-1], window, strides, pads)
    is_dilated = window != tuple(kernel)
    dilations = dilations if is_dilated else (1,) * len(kernel)
    if len(kernel) == 3 or is_dilated or groups > 1:
        x, padding = with_named_padding(x, padding)
    if len(kernel) == 3:
        return _biased(
            tf.nn.conv3d(x, w, (1, *strides, 1), padding, dilations=(1, *dilations, 1)), b
        )
    # The depthwise kernel has one stride for both axes. A 1-D window has one row at any stride.
    has_one_stride = strides[0] == strides[1] or x.shape[1] == window[0] == 1
    if 1 < groups == x.shape[-1] and has_one_stride and not is_dilated:
        w, stride = tf.reshape(w, (*kernel, groups, -1)), strides[1]
        return _biased(tf.nn.depthwise_conv2d(x, w, (1, stride, stride, 1), padding), b)
    return _biased(tf.nn.conv2d(x, w, strides, padding, dilations=dilations), b)


def _transposes_natively(*_: TensorType, groups: int, dilations: Ints, **__: Any) -> bool:
    return groups == 1 and not _confuses_conv3d(dilations=dilations)


@OPERATORS.register("ConvTranspose", when=_transposes_natively)
def conv_transpose(
    x: tf.Tensor,
    w: tf.Tensor,
    b: tf.Tensor | None = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    types: list[TensorType],
    **_: Any,
) -> tf.Tensor:
    shape = types[-1].shape
    padding = padding_of(shape[1:-1], spans(kernel, dilations), strides, pads)
    if isinstance(padding, str):
        return _biased(tf.nn.conv_transpose(x, w, shape, strides, padding, dilations=dilations), b)
    whole = [size + sum(widths) for size, widths in zip(shape, padding, strict=True)]
    y = tf.nn.conv_transpose(x, w, whole, strides, "VALID", dilations=dilations)
    return _biased(tf.slice(y, (0, *halves(pads)[0], 0), shape), b)
