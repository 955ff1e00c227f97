"""Normalisations and softmax."""

import math

import tensorflow as tf

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from ..context import ConversionContext
from ..table import OPERATORS


@OPERATORS.rewrite("Softmax", when=lambda x, axis: len(x.shape) > 5)
def softmax_of_fewer_axes(x: Tensor, *, axis: int) -> Tensor:
    """oneDNN's softmax takes at most five axes."""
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
    setting: ConversionContext,
) -> tf.Tensor:
    normalise = _unfused_batch_norm if x.dtype == tf.float64 else tf.raw_ops.FusedBatchNormV3
    y, new_mean, new_variance, *_ = normalise(
        x=x,
        scale=scale,
        offset=shift,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        exponential_avg_factor=1 - momentum if training else 1,
        data_format=setting.format_of(2),
        is_training=training,
    )
    if training:
        mean.assign(new_mean, read_value=False)
        variance.assign(new_variance, read_value=False)
    return y


def _unfused_batch_norm(
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> tuple[tf.Tensor, ...]:
    """Stands in for the fused kernel, which has no float64."""
    axes = [axis for axis, letter in enumerate(data_format) if letter != "C"]
    used = tf.nn.moments(x, axes) if is_training else (mean, variance)
    by_channel = [-1 if letter == "C" else 1 for letter in data_format]
    centre, spread, scale, offset = (tf.reshape(y, by_channel) for y in (*used, scale, offset))
    count = math.prod(x.shape[axis] for axis in axes)
    return (
        (x - centre) * (tf.math.rsqrt(spread + epsilon) * scale) + offset,
        mean + exponential_avg_factor * (used[0] - mean),
        variance + exponential_avg_factor * (used[1] * (count / max(count - 1, 1)) - variance),
    )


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
    x: tf.Tensor,
    scale: tf.Tensor,
    shift: tf.Tensor,
    *,
    groups: int,
    epsilon: float,
    setting: ConversionContext,
) -> tf.Tensor:
    if setting.data_format == "nchw":
        y = _standardised(tf.reshape(x, (x.shape[0], groups, -1)), [2], epsilon)
        return tf.reshape(y, x.shape) * scale[:, None, None] + shift[:, None, None]
    grouped = tf.reshape(x, (x.shape[0], -1, groups, x.shape[-1] // groups))
    return tf.reshape(_standardised(grouped, [1, 3], epsilon), x.shape) * scale + shift


def _fits_lrn(x: TensorType, *, size: int, alpha: float, beta: float, bias: float) -> bool:
    """Whether the window is centred, and the settings are within cuDNN's limits."""
    return x.dtype == "float32" and size in range(3, 16, 2) and beta >= 0.01 and bias >= 1e-5


@OPERATORS.register("LRN", when=_fits_lrn)
def local_response(
    x: tf.Tensor, *, size: int, alpha: float, beta: float, bias: float, setting: ConversionContext
) -> tf.Tensor:
    return setting.as_channels_last(lambda y: tf.nn.lrn(y, size // 2, bias, alpha / size, beta), x)
