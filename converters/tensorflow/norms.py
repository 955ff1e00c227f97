"""Normalisations, of channels-last images, and softmax."""

import math

import tensorflow as tf

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints
from samegraph.graph.sketch import Tensor

from .table import OPERATORS


@OPERATORS.rewrite("Softmax", when=lambda x, axis: len(x.shape) > 5)
def softmax_of_fewer_axes(x: Tensor, *, axis: int) -> Tensor:
    """oneDNN's takes five at most."""
    merged = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    return merged.apply("Softmax", axis=1).reshape(*x.shape)


OPERATORS.register("Softmax")(tf.nn.softmax)
OPERATORS.register("LogSoftmax")(tf.nn.log_softmax)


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


def _standardised(x: tf.Tensor, axes: Ints, epsilon: float) -> tf.Tensor:
    # Centred first: `tf.nn.batch_normalization` scales first, and loses digits to a large mean.
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
    return centred * tf.math.rsqrt(variance + epsilon)


@OPERATORS.register("LayerNormalization")
def layer_norm(x: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor, *, epsilon: float) -> tf.Tensor:
    return _standardised(x, [-1], epsilon) * scale + shift


@OPERATORS.register("GroupNormalization")
def group_norm(
    x: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor, *, groups: int, epsilon: float
) -> tf.Tensor:
    grouped = tf.reshape(x, (x.shape[0], -1, groups, x.shape[-1] // groups))
    return tf.reshape(_standardised(grouped, [1, 3], epsilon), x.shape) * scale + shift


def _fits_lrn(x: TensorType, *, size: int, alpha: float, beta: float, bias: float) -> bool:
    """The window is centred, and the rest are cuDNN's limits."""
    return size in range(3, 16, 2) and beta >= 0.01 and bias >= 1e-5


@OPERATORS.register("LRN", when=_fits_lrn)
def local_response(x: tf.Tensor, *, size: int, alpha: float, beta: float, bias: float) -> tf.Tensor:
    return tf.nn.local_response_normalization(x, size // 2, bias, alpha / size, beta)
