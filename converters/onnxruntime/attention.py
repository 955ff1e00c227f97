"""Attention with a KV cache."""

from typing import Any

from samegraph.graph.builder import Tensor

from .table import INFERENCE, MICROSOFT, Call


# With a bias, the kernel needs that to be as long as the part of the cache that is in use.
@INFERENCE.rewrite("CachedAttention", when=lambda *operands, **_: len(operands) == 6)
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    *,
    scale: float,
    window: int,
) -> list[Tensor]:
    batch, heads, length, _ = query.shape
    merged = [x.transpose(0, 2, 1, 3).reshape(batch, length, -1) for x in (query, key, value)]
    total = (start + length).cast("int32")
    operands = *merged[1:], keys, values, (total - 1).expand(batch), total.reshape()
    settings = {"num_heads": heads, "kv_num_heads": key.shape[1], "scale": scale}
    y = merged[0].apply(
        "GroupQueryAttention", *operands, **settings, local_window_size=window or -1
    )
    assert y.producer is not None
    updated = [y.builder.extra_output(y.producer, x.type) for x in (keys, values)]
    return [y.reshape(batch, length, heads, -1).transpose(0, 2, 1, 3), *updated]


@INFERENCE.register("GroupQueryAttention")
def group_query_attention(*operands: str, **attributes: Any) -> Call:
    return Call("GroupQueryAttention", operands, attributes, domain=MICROSOFT)
