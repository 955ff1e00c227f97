"""Readers that keep attention one canonical operator, for generation.

They take the place of the usual readers of these operators, and call those for rarer forms.
"""

from typing import Any

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor

from . import attention as decomposed
from .attention import merge_heads
from .transformers import query_key_and_value, rotated_at


def attention(query: Tensor, *others: Tensor | None, **attributes: Any) -> list[Tensor]:
    """ONNX's Attention. Without a cache, a boolean mask or a causal one, it stays one operator."""
    given = [x for x in others if x]
    is_plain = query.rank == 4 and len(given) == len(others) <= 3
    is_plain &= all(x.dtype == query.dtype and x.rank == 4 for x in given)
    has_options = any(x for name, x in attributes.items() if name != "scale")
    if not is_plain or has_options:
        return decomposed.attention(query, *others, **attributes)  # type: ignore[arg-type]
    scale = attributes.get("scale") or query.shape[3] ** -0.5
    return [query.apply("Attention", *given, scale=scale)]


def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    keys: Tensor,
    values: Tensor,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    given_positions: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> list[Tensor]:
    """GroupQueryAttention on a cache of fixed size, with all samples at the same position."""
    if softcap or smooth_softmax == 1:
        raise Unsupported("only a plain softmax is supported")
    query, key, value = query_key_and_value(query, key, value, num_heads, kv_num_heads)
    batch, _, length, head_size = query.shape
    start = last_positions.cast("int64").reshape(batch).part(0, 0, 1) + (1 - length)
    if do_rotary and cos and sin:
        positions = given_positions or (query.builder.arange(length) + start).reshape(1, length)
        query, key = (rotated_at(x, positions, cos, sin, rotary_interleaved) for x in (query, key))
    operands = [key, value, keys, values, start, *filter(None, [bias])]
    settings = {"scale": scale or head_size**-0.5, "window": max(local_window_size, 0)}
    y = query.apply("CachedAttention", *operands, **settings)
    assert y.producer is not None
    updated = [y.builder.extra_output(y.producer, x.type) for x in (keys, values)]
    return [merge_heads(y), *updated]


FUSED_ATTENTION = {
    "Attention": attention,
    "com.microsoft.GroupQueryAttention": group_query_attention,
}
