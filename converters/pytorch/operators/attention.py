"""Attention and its KV cache."""

from torch import Tensor
from torch.nn import functional

from samegraph.graph.model import TensorType

from ..table import OPERATORS


@OPERATORS.register("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    types: list[TensorType],
) -> Tensor:
    # Releases before 2.5 lack this argument, so pass it only where it is needed.
    grouping = {"enable_gqa": True} if types[0].shape[1] != types[1].shape[1] else {}
    return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale, **grouping)


@OPERATORS.register("CacheUpdate")
def cache_update(cache: Tensor, start: Tensor, new: Tensor, *, types: list[TensorType]) -> Tensor:
    positions = start.new_ones(types[2].shape[2]).cumsum(0) + (start - 1)
    return cache.index_copy_(2, positions, new)
