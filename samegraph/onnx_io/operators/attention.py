"""ONNX's own Attention and RotaryEmbedding, from opset 23.

Inside attention, tensors have the axes (batch, heads, sequence, head size).
"""

import math

import numpy as np

from samegraph.graph.builder import Tensor, concat, stack

from .elementwise import matrix_product
from .table import reads


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Split the features of a (batch, sequence, features) tensor into heads."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def scaled_scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """The scaled products of queries and keys. A scale of 0 stands for the usual one."""
    return matrix_product(query, key.transpose(0, 1, 3, 2)) * (scale or query.shape[-1] ** -0.5)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotate pairs of each head's first features. The angles are by batch, sequence and pair."""
    half = cos.shape[-1]
    cos, sin = (table.reshape(-1, 1, x.shape[2], half) for table in (cos, sin))
    if interleaved:
        first, second = x.part(3, 0, 2 * half, 2), x.part(3, 1, 2 * half, 2)
    else:
        first, second = x.part(3, 0, half), x.part(3, half, 2 * half)
    pair = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        pair = [stack(pair, 4).reshape(*x.shape[:3], -1)]
    return concat([*pair, x.part(3, 2 * half, x.shape[3])], 3)


@reads("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (table.part(table.rank - 1, 0, half) for table in (cos, sin))
    if positions:
        cos, sin = cos.take(positions, 0), sin.take(positions, 0)
    y = rotated(heads, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y


@reads("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float = 0,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    """`key_counts` is the number of keys in each sample that are not padding."""
    has_merged_heads = query.rank == 3
    if has_merged_heads:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key and past_value:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    products = scaled_scores(query, _for_each_head(key, query), scale)
    capped = (products / softcap).apply("Tanh") * softcap if softcap > 0 else products
    window = left_window_size, 0 if is_causal else right_window_size
    visible = _visible_keys(products, past_key.shape[2] if past_key else 0, key_counts, window)
    bias = _bias(products, mask, visible)
    weights = _masked_softmax(capped, bias) if bias else capped.apply("Softmax", axis=3)
    y = matrix_product(weights, _for_each_head(value, query))
    stages = [products, capped, capped + bias if bias else capped, weights]
    return [merge_heads(y) if has_merged_heads else y, key, value, stages[qk_matmul_output_mode]]


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of the keys or values for the query heads that share it."""
    heads, own = query.shape[1], x.shape[1]
    return x if own == heads else x.take(np.arange(heads) // (heads // own), 1)


def _visible_keys(
    scores: Tensor, past: int, key_counts: Tensor | None, window: tuple[int, int]
) -> list[Tensor]:
    """The conditions under which a query sees a key.

    `window` is how many keys it sees before and after its own position, or -1 for all.
    """
    builder, (length, total) = scores.builder, scores.shape[2:]
    keys, queries = builder.arange(total), builder.arange(length).unsqueeze(1) + past
    conditions = []
    if key_counts:
        counts = key_counts.reshape(-1, 1, 1, 1)
        queries = queries + (counts - length)
        conditions.append(keys.apply("Less", counts))
    if window[0] >= 0:
        conditions.append((queries - window[0]).apply("LessOrEqual", keys))
    if window[1] >= 0:
        conditions.append(keys.apply("LessOrEqual", queries + window[1]))
    return conditions


def _bias(scores: Tensor, mask: Tensor | None, visible: list[Tensor]) -> Tensor | None:
    """What is added to the scores, with minus infinity for hidden keys. None if nothing is."""
    bias = scores.builder.constant([0], scores.dtype)
    if mask:
        bias = mask.where(bias, -math.inf) if mask.dtype == "bool" else mask.cast(scores.dtype)
        bias = bias.pad([0], [scores.shape[3] - mask.shape[-1]], -math.inf)
    for condition in visible:
        bias = condition.where(bias, -math.inf)
    return bias if mask or visible else None


def _masked_softmax(scores: Tensor, bias: Tensor) -> Tensor:
    """A softmax that gives zeros, not NaN, for a query that sees no key."""
    is_hidden = bias.apply("Equal", -math.inf).cast(bias.dtype)
    sees_none = is_hidden.reduce("ReduceMin", [-1]).apply("Equal", 1)
    if sees_none.is_constant and not sees_none.static().any():
        return (scores + bias).apply("Softmax", axis=3)
    return sees_none.where(0, (scores + sees_none.where(0, bias)).apply("Softmax", axis=3))
