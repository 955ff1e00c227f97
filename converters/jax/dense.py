"""Matrix products, dropout and the loss."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .broadcasting import add
from .table import OPERATORS


@OPERATORS.register("MatMul")
def matmul(a: Array, b: Array) -> Array:
    if b.ndim > 2:
        return jnp.matmul(a, b)
    return jnp.matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[-1])


@OPERATORS.register("Gemm")
def gemm(x: Array, w: Array, b: Array | None = None, *, transpose_b: bool) -> Array:
    y = matmul(x, w.T if transpose_b else w)
    return y if b is None else add(y, b)


@OPERATORS.register("Dropout")
def dropout(x: Array, *, ratio: float, key: Array) -> Array:
    is_kept = jax.random.bernoulli(key, np.float32(1 - ratio), x.shape)
    return jnp.where(is_kept, x / (1 - ratio), jnp.zeros_like(x))


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, 1) - chosen)
