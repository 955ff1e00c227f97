"""Pooling and resizing."""

import math
from typing import Any

from keras import ops

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .table import ON_TENSORFLOW, OPERATORS
from .windows import LAST, filled, padded, padding_name, spatial_axes


@OPERATORS.register("MaxPool")
def max_pool(x: Any, *, kernel: Ints, strides: Ints, pads: Ints, data_format: str = LAST) -> Any:
    x, padding = padded(x, kernel, strides, pads, data_format, -math.inf)
    return ops.max_pool(x, tuple(kernel), tuple(strides), padding, data_format)


def _has_a_divisor(x: TensorType, *, kernel: Ints, strides: Ints, pads: Ints, **rest: bool) -> bool:
    return rest["count_pads"] or padding_name(x.shape[2:], kernel, strides, pads) is not None


@OPERATORS.register("AveragePool", when=_has_a_divisor)
def average_pool(
    x: Any, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool, data_format: str = LAST
) -> Any:
    if count_pads and any(pads):  # Keras leaves its own padding out of the count
        x = filled(x, pads, data_format)
        padding = "valid"
    else:
        x, padding = padded(x, kernel, strides, pads, data_format)
    return ops.average_pool(x, tuple(kernel), tuple(strides), padding, data_format)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Any, *, data_format: str = LAST) -> Any:
    return ops.mean(x, spatial_axes(x, data_format), keepdims=True)


def _can_resize(x: TensorType, *, sizes: Ints, method: str) -> bool:
    """Whether Keras has this resize. TensorFlow interpolates in float32, whatever it is given."""
    is_narrowed = ON_TENSORFLOW and x.dtype == "float64"
    return method == "nearest" or (method == "linear" and not is_narrowed)


@OPERATORS.register("Resize", when=_can_resize)
def resize(x: Any, *, sizes: Ints, method: str, data_format: str = LAST) -> Any:
    interpolation = "bilinear" if method == "linear" else "nearest"
    return ops.image.resize(x, tuple(sizes), interpolation, data_format=data_format)
