"""Attention, for which TensorFlow has no fused kernel, and its KV cache."""

import numpy as np
import tensorflow as tf

from ..table import OPERATORS


@OPERATORS.register("Attention")
def attention(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    bias: tf.Tensor | None = None,
    *,
    scale: float,
) -> tf.Tensor:
    """Unlike the shared decomposition, this does not copy the keys to transpose them."""
    groups, by_head = tuple(key.shape[:2]), (*query.shape[:3], -1)
    stacked = tf.reshape(query * scale, (*groups, -1, query.shape[3]))
    scores = tf.reshape(tf.matmul(stacked, key, transpose_b=True), by_head)
    weights = tf.nn.softmax(scores if bias is None else scores + bias)
    return tf.reshape(tf.matmul(tf.reshape(weights, (*groups, -1, key.shape[2])), value), by_head)


@OPERATORS.register("CacheUpdate")
def cache_update(cache: tf.Tensor, start: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Write in place. A scatter would copy the cache, since the caller still holds it."""
    batch, heads, capacity, size = cache.shape
    offsets = np.arange(batch * heads)[:, None] * capacity + np.arange(new.shape[2])
    rows = tf.cast(start, tf.int32) + offsets.astype(np.int32).reshape(-1)
    flat_cache, flat_new = (tf.reshape(x, (-1, size)) for x in (cache, new))
    return tf.reshape(tf.raw_ops.InplaceUpdate(x=flat_cache, i=rows, v=flat_new), cache.shape)
