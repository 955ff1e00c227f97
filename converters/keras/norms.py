"""Normalisations and softmax."""

import math
from typing import Any

from keras import ops

from .broadcasting import MAX_AXES
from .table import OPERATORS
from .windows import LAST, around


@OPERATORS.register("BatchNormalization")
def batch_norm(
    x: Any,
    scale: Any,
    shift: Any,
    *running: Any,
    epsilon: float,
    momentum: float,
    training: bool,
    data_format: str = LAST,
) -> Any:
    wide = ops.cast(x, scale.dtype)
    axis = -1 if data_format == LAST else 1
    statistics = running
    if training:
        statistics = ops.moments(wide, (0, 1, 2) if data_format == LAST else (0, 2, 3))
        for variable, latest in zip(running, statistics, strict=True):
            variable.assign(variable.value * momentum + latest * (1 - momentum))
    return ops.cast(
        ops.batch_normalization(wide, *statistics, axis, shift, scale, epsilon), x.dtype
    )


@OPERATORS.register("LayerNormalization")
def layer_norm(x: Any, scale: Any, shift: Any, *, epsilon: float) -> Any:
    return ops.layer_normalization(x, scale, shift, epsilon=epsilon)


@OPERATORS.register("GroupNormalization")
def group_norm(
    x: Any, scale: Any, shift: Any, *, groups: int, epsilon: float, data_format: str = LAST
) -> Any:
    batch = x.shape[0]
    each = scale.shape[0] // groups
    is_last = data_format == LAST
    grouped = ops.reshape(x, (batch, -1, groups, each) if is_last else (batch, groups, -1))
    mean, variance = ops.moments(grouped, (1, 3) if is_last else (2,), keepdims=True)
    y = ops.reshape((grouped - mean) * ops.rsqrt(variance + epsilon), tuple(x.shape))
    by_channel = around((1, 1), 1, -1, data_format)
    return y * ops.reshape(scale, by_channel) + ops.reshape(shift, by_channel)


@OPERATORS.register("Softmax")
def softmax(x: Any, *, axis: int) -> Any:
    shape = tuple(x.shape)
    if len(shape) <= MAX_AXES:
        return ops.softmax(x, axis)
    rows = ops.reshape(x, (math.prod(shape[:axis]), shape[axis], -1))
    return ops.reshape(ops.softmax(rows, 1), shape)


OPERATORS.register("LogSoftmax")(ops.log_softmax)
