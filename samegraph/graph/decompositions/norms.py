"""Normalisations."""

import operator
from collections.abc import Iterable
from functools import reduce

from samegraph.graph.builder import Tensor

from .table import decomposes


def moments(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the input minus that mean, and the biased variance."""
    axes = list(axes)
    mean = x.reduce("ReduceMean", axes)
    centred = x - mean
    return mean, centred, (centred * centred).reduce("ReduceMean", axes)


def standardised(x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    """Normalise to zero mean and unit variance over the axes."""
    _, centred, variance = moments(x, axes)
    return centred / (variance + epsilon).apply("Sqrt")


def by_channel(weight: Tensor, x: Tensor) -> Tensor:
    """Reshape a per-channel weight to broadcast against the channels-first `x`."""
    return weight.reshape(1, -1, *(1,) * (x.rank - 2))


@decomposes("LayerNormalization")
def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float) -> Tensor:
    return standardised(x, [-1], epsilon) * scale + shift


@decomposes("GroupNormalization")
def group_norm(x: Tensor, scale: Tensor, shift: Tensor, *, groups: int, epsilon: float) -> Tensor:
    y = standardised(x.reshape(x.shape[0], groups, -1), [2], epsilon).reshape(*x.shape)
    return y * by_channel(scale, x) + by_channel(shift, x)


@decomposes("LRN")
def local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    others = (0,) * (x.rank - 2)
    squares = (x * x).pad(((size - 1) // 2, *others), (size // 2, *others))
    total = reduce(operator.add, (squares.part(1, k, k + x.shape[1]) for k in range(size)))
    return x * (total * (alpha / size) + bias).apply("Pow", -beta)
