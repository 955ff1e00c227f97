"""Convolution, pooling and batch norm, on NHWC images and HWIO filters."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samegraph.graph.padding import Ints, halves, same_pads, spans, used_pads

from .table import OPERATORS

Padding = str | list[list[int]]


def _padding(x: tf.Tensor, window: Ints, strides: Ints, pads: Ints) -> Padding:
    """By name wherever that means the same: more of the fast kernels take it."""
    sizes = x.shape[1:3]
    pads = used_pads(sizes, window, strides, pads)
    if not any(pads):
        return "VALID"
    outputs_match = all(
        (size + start + end - span) // stride + 1 == -(-size // stride)
        for size, start, end, span, stride in zip(
            sizes, *halves(pads), window, strides, strict=True
        )
    )
    if outputs_match and pads == same_pads(sizes, window, strides):
        return "SAME"
    top, left, bottom, right = pads
    return [[0, 0], [top, bottom], [left, right], [0, 0]]


@OPERATORS.register("Conv")
def conv(
    x: tf.Tensor,
    w: tf.Tensor,
    b: tf.Tensor | None = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    **_: Any,
) -> tf.Tensor:
    padding = _padding(x, spans(kernel, dilations), strides, pads)
    y = tf.nn.conv2d(x, w, strides, padding, dilations=dilations)
    return y if b is None else tf.nn.bias_add(y, b)


@OPERATORS.register("MaxPool")
def max_pool(x: tf.Tensor, *, kernel: Ints, strides: Ints, pads: Ints) -> tf.Tensor:
    padding = _padding(x, kernel, strides, pads)
    if not isinstance(padding, str):
        x, padding = tf.pad(x, padding, constant_values=x.dtype.min), "VALID"
    window = {"ksize": (1, *kernel, 1), "strides": (1, *strides, 1), "padding": padding}

    def pool(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        y = tf.raw_ops.MaxPool(input=x, **window)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            # oneDNN takes the gradient only if the pool is in the same graph, which in a backward
            # pass of its own it is not. In a whole step, Grappler merges the two pools again.
            pooled = tf.raw_ops.MaxPool(input=x, **window) if "CPU" in y.device else y
            return tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=pooled, grad=dy, **window)

        return y, gradient

    return tf.custom_gradient(pool)(x)


@OPERATORS.register("AveragePool")
def average_pool(x: tf.Tensor, *, kernel: Ints, strides: Ints) -> tf.Tensor:
    return tf.nn.avg_pool2d(x, kernel, strides, "VALID")


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, (1, 2), keepdims=True)


@OPERATORS.register("BatchNormalization")
def batch_norm(
    x: tf.Tensor,
    scale: tf.Tensor,
    shift: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *,
    epsilon: float,
    momentum: float,
    training: bool,
) -> tf.Tensor:
    y, new_mean, new_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=scale,
        offset=shift,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        exponential_avg_factor=1 - momentum if training else 1,
        is_training=training,
    )
    if training:
        mean.assign(new_mean, read_value=False)
        variance.assign(new_variance, read_value=False)
    return y
