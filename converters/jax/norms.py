"""Normalisations and softmax."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from samegraph.graph.padding import Ints

from .table import OPERATORS
from .windows import Images, widened

OPERATORS.register("Softmax")(jax.nn.softmax)
OPERATORS.register("LogSoftmax")(jax.nn.log_softmax)


def _moments(x: Array, axes: Ints) -> tuple[Array, Array]:
    """Compute mean and variance in two passes. The mean of squares loses digits to a large mean."""
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def _standardised(x: Array, axes: Ints, epsilon: float) -> Array:
    mean, variance = _moments(x, axes)
    return (x - mean) * lax.rsqrt(variance + epsilon)


@OPERATORS.register("LayerNormalization")
def layer_norm(x: Array, scale: Array, shift: Array, *, epsilon: float) -> Array:
    return _standardised(x, (-1,), epsilon) * scale + shift


@OPERATORS.register("GroupNormalization")
def group_norm(
    x: Array, scale: Array, shift: Array, *, images: Images, groups: int, epsilon: float
) -> Array:
    if images.is_last:
        grouped, axes = x.reshape(len(x), -1, groups, len(scale) // groups), (1, 3)
    else:
        grouped, axes = x.reshape(len(x), groups, 1, -1), (2, 3)
    y = _standardised(grouped, axes, epsilon).reshape(x.shape)
    return y * images.by_channel(scale, x.ndim) + images.by_channel(shift, x.ndim)


@OPERATORS.register("BatchNormalization")
def batch_norm(
    x: Array, *weights: Array, images: Images, epsilon: float, momentum: float, training: bool
) -> Any:
    """In training it also gives the new running statistics."""
    shape = [1] * x.ndim
    shape[images.channel_axis] = -1
    scale, shift, mean, variance = (each.reshape(shape) for each in weights)
    if not training:
        return _normalised(x, scale, shift, mean, variance, epsilon)
    y, *moments = _by_batch((0, *images.space_axes(x.ndim)), epsilon, x, scale, shift)
    pairs = zip((mean, variance), moments, strict=True)
    return y, *((momentum * old + (1 - momentum) * new).ravel() for old, new in pairs)


def _normalised(
    x: Array, scale: Array, shift: Array, mean: Array, variance: Array, epsilon: float
) -> Array:
    return ((widened(x) - mean) * (scale * lax.rsqrt(variance + epsilon)) + shift).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_batch(axes: Ints, epsilon: float, x: Array, scale: Array, shift: Array) -> Any:
    mean, variance = _moments(widened(x), axes)
    return _normalised(x, scale, shift, mean, variance, epsilon), mean, variance


def _by_batch_keeping(axes: Ints, epsilon: float, x: Array, scale: Array, shift: Array) -> Any:
    y, mean, variance = _by_batch(axes, epsilon, x, scale, shift)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _by_batch_gradients(axes: Ints, epsilon: float, kept: Any, given: Any) -> Any:
    """Compute the gradients with two sums over the images, where autodiff would make four."""
    x, scale, mean, inverse = kept
    dy = widened(given[0])
    centred = widened(x) - mean
    share = scale.size / x.size
    d_shift = jnp.sum(dy, axes, keepdims=True)
    d_scale = jnp.sum(dy * centred, axes, keepdims=True) * inverse
    dx = (dy - d_shift * share - centred * (d_scale * inverse * share)) * (scale * inverse)
    return dx.astype(x.dtype), d_scale, d_shift


_by_batch.defvjp(_by_batch_keeping, _by_batch_gradients)
