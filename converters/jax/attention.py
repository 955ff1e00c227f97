"""Attention and its KV cache."""

import jax
from jax import Array

from .table import OPERATORS


@OPERATORS.register("Attention", when=lambda query, key, value, *_, **__: key.shape == value.shape)
def attention(
    query: Array, key: Array, value: Array, bias: Array | None = None, *, scale: float
) -> Array:
    by_token = (x.swapaxes(1, 2) for x in (query, key, value))
    return jax.nn.dot_product_attention(*by_token, bias, scale=scale).swapaxes(1, 2)


@OPERATORS.register("CacheUpdate")
def cache_update(cache: Array, start: Array, new: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(cache, new, start[0], 2)
