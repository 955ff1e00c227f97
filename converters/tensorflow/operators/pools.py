"""Pooling and resizing."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from ..context import ConversionContext
from ..table import OPERATORS
from ..windows import padding_of, suits_cudnn, with_named_padding

_MAX_POOLS = {
    2: (tf.raw_ops.MaxPool, tf.raw_ops.MaxPoolGrad),
    3: (tf.raw_ops.MaxPool3D, tf.raw_ops.MaxPool3DGrad),
}


def _has_kernel(x: TensorType, **_: Any) -> bool:
    return x.dtype != "float64" or len(x.shape) == 4


def _eigen_pads_faster(x: tf.Tensor, kernel: Ints, pads: Ints, setting: ConversionContext) -> bool:
    """Whether Eigen's padded pool beats oneDNN's, which needs a padded copy.

    Eigen's has a slow gradient, and one thread per sample.
    """
    fits = len(kernel) == 2 and max(pads) < min(kernel) and x.dtype == tf.float32
    is_even = x.shape[0] % setting.threads == 0
    return fits and is_even and setting.on_onednn and not setting.training


@OPERATORS.register("MaxPool", when=_has_kernel)
def max_pool(
    x: tf.Tensor, *, kernel: Ints, strides: Ints, pads: Ints, setting: ConversionContext
) -> tf.Tensor:
    padding = padding_of(setting.sizes(x.shape), kernel, strides, pads)
    if not isinstance(padding, str) and suits_cudnn(pads, setting) and max(pads) < min(kernel):
        return tf.nn.max_pool2d(x, kernel, strides, setting.widths(pads), setting.format_of(2))
    if not isinstance(padding, str) and _eigen_pads_faster(x, kernel, padding, setting):
        return tf.nn.max_pool2d(x, kernel, strides, setting.widths(padding))
    x, padding = with_named_padding(x, padding, setting, x.dtype.min)
    window = {
        "ksize": setting.per_axis(kernel, 1),
        "strides": setting.per_axis(strides, 1),
        "padding": padding,
        "data_format": setting.format_of(len(kernel)),
    }
    forward, backward = _MAX_POOLS[len(kernel)]
    if not (setting.training and setting.on_onednn):
        return forward(input=x, **window)
    scope = tf.get_current_name_scope()  # a custom gradient would lose it, and the profiler with it

    def pool(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(dy: tf.Tensor) -> tf.Tensor:
            # oneDNN takes the gradient only if the pool is in the same graph, which in a backward
            # pass of its own it is not. In a whole step, Grappler merges the two pools again.
            with tf.name_scope(scope):
                pooled = forward(input=x, **window)
                return backward(
                    orig_input=x, orig_output=pooled, grad=dy, **window, name="gradient"
                )

        return forward(input=x, **window), gradient

    return tf.custom_gradient(pool)(x)


def _averages_natively(
    x: TensorType, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool
) -> bool:
    padding = padding_of(x.shape[2:], kernel, strides, pads)
    return _has_kernel(x) and (count_pads or isinstance(padding, str))


@OPERATORS.register("AveragePool", when=_averages_natively)
def average_pool(
    x: tf.Tensor,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    count_pads: bool,
    setting: ConversionContext,
) -> tf.Tensor:
    padding = padding_of(setting.sizes(x.shape), kernel, strides, pads)
    if count_pads and padding != "VALID":  # the kernel never counts its own padding
        x, padding = with_named_padding(x, pads, setting)
    return tf.nn.avg_pool(x, kernel, strides, padding, setting.format_of(len(kernel)))


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: tf.Tensor, *, setting: ConversionContext) -> tf.Tensor:
    return tf.reduce_mean(x, setting.sizes(range(4)), keepdims=True)


# The bilinear kernel gives float32 whatever it is given.
@OPERATORS.register(
    "Resize", when=lambda x, method, **_: method == "nearest" or x.dtype == "float32"
)
def resize(x: tf.Tensor, *, sizes: Ints, method: str, setting: ConversionContext) -> tf.Tensor:
    corners = method == "linear_align_corners"
    kernel = tf.raw_ops.ResizeNearestNeighbor if method == "nearest" else tf.raw_ops.ResizeBilinear
    grid = {"size": sizes, "align_corners": corners, "half_pixel_centers": not corners}
    return setting.as_channels_last(lambda images: kernel(images=images, **grid), x)
