"""Activations, logic, scans and padding."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from samegraph.graph.builder import Tensor, concat
from samegraph.graph.padding import Ints, halves

from .table import decomposes


@decomposes("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        curve = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh")
    else:
        curve = (x * math.sqrt(0.5)).apply("Erf")
    return x * 0.5 * (curve + 1)


@decomposes("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).apply("Clip", low=0.0, high=1.0)


@decomposes("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)


def _is_positive(x: Tensor) -> Tensor:
    return x.builder.add("Less", 0, x)


@decomposes("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return _is_positive(x).where(x, x * alpha)


@decomposes("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    positive = _is_positive(x)
    return positive.where(x, (positive.where(0, x).apply("Exp") - 1) * alpha)


@decomposes("Softplus")
def softplus(x: Tensor) -> Tensor:
    positive = _is_positive(x)
    return positive.where(x, 0) + (positive.where(-x, x).apply("Exp") + 1).apply("Log")


@decomposes("Clip")
def clip(x: Tensor, *, low: float, high: float) -> Tensor:
    return x.apply("Max", low).apply("Min", high)


@decomposes("Max")
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("Less", b).where(b, a)


@decomposes("Min")
def minimum(a: Tensor, b: Tensor) -> Tensor:
    return b.apply("Less", a).where(b, a)


@decomposes("Round")
def round_to_even(x: Tensor, *, offset: float) -> Tensor:
    x = x + offset if offset else x
    below = x.apply("Floor")
    fraction = x - below
    is_odd = ((below * 0.5).apply("Floor") * 2).apply("Less", below)
    is_tie = fraction.apply("Equal", 0.5).apply("And", is_odd)
    return below + x.builder.add("Less", 0.5, fraction).apply("Or", is_tie).cast(x.dtype)


@decomposes("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return x.apply("Equal", x).apply("Not")


@decomposes("ReduceMin")
def reduce_min(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return -(-x).reduce("ReduceMax", axes, keepdims)


@decomposes("ReduceProd")
def reduce_product(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    # Multiply the two halves of each axis together, until one element is left.
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            half = size // 2
            pairs = reduce(operator.mul, x.part(axis, 0, 2 * half).split(2, axis))
            x = concat([pairs, x.part(axis, 2 * half, size)], axis)
    return x.reshape(*(size for axis, size in enumerate(x.shape) if keepdims or axis not in axes))


@decomposes("CumSum")
def cumulative_sum(x: Tensor, *, axis: int) -> Tensor:
    return parallel_scan("Add", x, axis)


def parallel_scan(op: str, x: Tensor, axis: int) -> Tensor:
    """Accumulate along an axis. Each step doubles the number of terms in every partial result."""
    size, shift = x.shape[axis], 1
    while shift < size:
        combined = x.part(axis, shift, size).apply(op, x.part(axis, 0, size - shift))
        x = concat([x.part(axis, 0, shift), combined], axis)
        shift *= 2
    return x


@decomposes("Pad")
def pad(x: Tensor, *, pads: Ints, mode: Any, value: float) -> Tensor:
    for axis, widths in enumerate(zip(*halves(pads), strict=True)):
        if any(widths) and mode != "constant":
            x = x.take(np.pad(np.arange(x.shape[axis]), widths, mode), axis)
        elif any(widths):
            shapes = ((*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths)
            before, after = (x.builder.full(shape, value, x.dtype) for shape in shapes)
            x = concat([before, x, after], axis)
    return x
