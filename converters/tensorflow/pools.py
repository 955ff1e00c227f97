"""Pooling and resizing, on channels-last images."""

from collections.abc import Callable

import tensorflow as tf

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .table import OPERATORS
from .windows import padding_of, widths, with_named_padding

_MAX_POOLS = {
    2: (tf.raw_ops.MaxPool, tf.raw_ops.MaxPoolGrad),
    3: (tf.raw_ops.MaxPool3D, tf.raw_ops.MaxPool3DGrad),
}


@OPERATORS.register("MaxPool")
def max_pool(x: tf.Tensor, *, kernel: Ints, strides: Ints, pads: Ints) -> tf.Tensor:
    x, padding = with_named_padding(
        x, padding_of(x.shape[1:-1], kernel, strides, pads), x.dtype.min
    )
    window = {"ksize": (1, *kernel, 1), "strides": (1, *strides, 1), "padding": padding}
    forward, backward = _MAX_POOLS[len(kernel)]
    scope = tf.get_current_name_scope()  # a custom gradient would lose it, and the profiler with it

    def pool(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        y = forward(input=x, **window)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            # oneDNN takes the gradient only if the pool is in the same graph, which in a backward
            # pass of its own it is not. In a whole step, Grappler merges the two pools again.
            with tf.name_scope(scope):
                pooled = forward(input=x, **window) if "CPU" in y.device else y
                return backward(
                    orig_input=x, orig_output=pooled, grad=dy, **window, name="gradient"
                )

        return y, gradient

    return tf.custom_gradient(pool)(x)


def _averages_natively(
    x: TensorType, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool
) -> bool:
    padding = padding_of(x.shape[2:], kernel, strides, pads)
    return count_pads or isinstance(padding, str)


@OPERATORS.register("AveragePool", when=_averages_natively)
def average_pool(
    x: tf.Tensor, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool
) -> tf.Tensor:
    padding = padding_of(x.shape[1:-1], kernel, strides, pads)
    if count_pads and padding != "VALID":  # the kernel never counts its own padding
        x, padding = tf.pad(x, widths(pads)), "VALID"
    return tf.nn.avg_pool(x, kernel, strides, padding)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, (1, 2), keepdims=True)


@OPERATORS.register("Resize")
def resize(x: tf.Tensor, *, sizes: Ints, method: str) -> tf.Tensor:
    if method == "nearest":
        return tf.raw_ops.ResizeNearestNeighbor(images=x, size=sizes, half_pixel_centers=True)
    corners = method == "linear_align_corners"
    return tf.raw_ops.ResizeBilinear(
        images=x, size=sizes, align_corners=corners, half_pixel_centers=not corners
    )
