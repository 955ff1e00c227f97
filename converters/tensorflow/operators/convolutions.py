"""Convolutions, on filters whose window comes first."""

from typing import Any

import numpy as np
import tensorflow as tf

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, spans

from ..context import ConversionContext
from ..table import OPERATORS
from ..windows import padding_of, suits_cudnn, with_named_padding
from .dense import biased


def _biased(y: tf.Tensor, b: tf.Tensor | None, setting: ConversionContext) -> tf.Tensor:
    return biased(y, b, setting, setting.format_of(2))


def _confuses_conv3d(*_: TensorType, dilations: Ints, **__: Any) -> bool:
    """Whether it meets a bug of Conv3D, whose shape inference swaps the last two dilations."""
    return len(dilations) == 3 and dilations[1] != dilations[2]


@OPERATORS.rewrite("Conv", when=_confuses_conv3d)
def undilated(
    x: Tensor, w: Tensor, *bias: Tensor, kernel: Ints, dilations: Ints, **rest: Any
) -> Tensor:
    """The filters get zeros in their gaps."""
    window = spans(kernel, dilations)
    w = w.pad((0, 0, 0), (1, 1, 1))
    for axis, (span, step) in enumerate(zip(window, dilations, strict=True), 2):
        offsets = np.arange(span)
        w = w.take(np.where(offsets % step, -1, offsets // step), axis)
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
    setting: ConversionContext,
    **_: Any,
) -> tf.Tensor:
    window = spans(kernel, dilations)
    sizes = setting.sizes(x.shape)
    padding: Any = padding_of(sizes, window, strides, pads)
    form = setting.format_of(len(kernel))
    is_dilated = window != tuple(kernel)
    dilations = setting.per_axis(dilations if is_dilated else (1,) * len(kernel), 1)
    if suits_cudnn(pads, setting):
        padding = setting.widths(pads)
    # With explicit padding, the gradients would go to Eigen, at several times oneDNN's cost.
    elif len(kernel) == 3 or is_dilated or groups > 1 or (setting.training and setting.on_onednn):
        x, padding = with_named_padding(x, padding, setting)
    elif not isinstance(padding, str):
        padding = setting.widths(padding)
    # The depthwise kernel has one stride for both axes. A 1-D window has one row at any stride.
    has_one_stride = strides[0] == strides[1] or setting.sizes(x.shape)[0] == window[0] == 1
    if 1 < groups == x.shape[setting.channel_axis] and has_one_stride and not is_dilated:
        w = tf.reshape(w, (*kernel, groups, -1))
        steps = setting.per_axis((strides[1],) * 2, 1)
        return _biased(tf.nn.depthwise_conv2d(x, w, steps, padding, form), b, setting)
    convolve = tf.nn.conv3d if len(kernel) == 3 else tf.nn.conv2d
    y = convolve(x, w, setting.per_axis(strides, 1), padding, form, dilations)
    return _biased(y, b, setting)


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
    setting: ConversionContext,
    **_: Any,
) -> tf.Tensor:
    shape = types[-1].shape
    form = setting.format_of(len(kernel))
    padding = padding_of(setting.sizes(shape), spans(kernel, dilations), strides, pads)
    if isinstance(padding, str):
        y = tf.nn.conv_transpose(x, w, shape, strides, padding, form, dilations)
        return _biased(y, b, setting)
    widths = setting.widths(padding)
    whole = [size + sum(ends) for size, ends in zip(shape, widths, strict=True)]
    y = tf.nn.conv_transpose(x, w, whole, strides, "VALID", form, dilations)
    return _biased(tf.slice(y, [start for start, _ in widths], shape), b, setting)
