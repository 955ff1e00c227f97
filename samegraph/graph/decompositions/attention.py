"""Attention and its KV cache. Tensors have the axes (batch, heads, tokens, head size)."""

from samegraph.graph.builder import Tensor

from .table import decomposes

_HIDDEN = -1e30  # a score that softmax turns into exactly zero


@decomposes("Attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, *, scale: float
) -> Tensor:
    # Stack the query heads that share a key head, so that the keys need not be repeated.
    groups = key.shape[:2]
    scores = query.reshape(*groups, -1, query.shape[3]).apply("MatMul", key.transpose(0, 1, 3, 2))
    scores = scores.reshape(*query.shape[:3], -1) * scale
    weights = (scores + bias if bias else scores).apply("Softmax", axis=3)
    mixed = weights.reshape(*groups, -1, key.shape[2]).apply("MatMul", value)
    return mixed.reshape(*query.shape[:3], -1)


@decomposes("CacheUpdate")
def cache_update(cache: Tensor, start: Tensor, new: Tensor) -> Tensor:
    offsets = cache.builder.arange(cache.shape[2]) - start
    nearest = offsets.apply("Max", 0).apply("Min", new.shape[2] - 1)
    is_new = offsets.apply("Equal", nearest).reshape(1, 1, -1, 1)
    return is_new.where(new.take(nearest, 2), cache)


@decomposes("CachedAttention")
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    window: int,
) -> list[Tensor]:
    builder = query.builder
    keys, values = keys.apply("CacheUpdate", start, key), values.apply("CacheUpdate", start, value)
    positions = (builder.arange(query.shape[2]) + start).reshape(1, 1, -1, 1)
    distances = positions - builder.arange(keys.shape[2])
    is_seen = builder.add("LessOrEqual", 0, distances)
    if window:
        is_seen = is_seen.apply("And", distances.apply("Less", window))
    mask = is_seen.where(bias or builder.constant(0, query.dtype), _HIDDEN)
    return [query.apply("Attention", keys, values, mask, scale=scale), keys, values]
