"""Broadcasts in half precision, whose gradients XLA would sum in that precision and so lose."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from .windows import widened


def _widely(combine: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def combined(a: Array, b: Array) -> Array:
        if a.shape == b.shape or a.dtype.itemsize != 2:
            return combine(a, b)
        return combine(widened(a), widened(b)).astype(a.dtype)

    return combined


add, subtract, multiply = map(_widely, (jnp.add, jnp.subtract, jnp.multiply))


def expand(x: Array, *, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(widened(x) if x.dtype.itemsize == 2 else x, shape).astype(x.dtype)
