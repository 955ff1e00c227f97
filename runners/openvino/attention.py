"""Reads GroupQueryAttention as the nodes that OpenVINO fuses into its kernel with a KV cache."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.frontend.onnx import ConversionExtension

_BIAS = 10  # the position of that input


def group_query_attention() -> ConversionExtension:
    """The extension for one of samegraph's exports, whose nodes rotate nothing themselves."""
    masks: dict[int, Any] = {}

    def convert(node: Any) -> list[ov.Output]:
        query, key, value, past_keys, past_values, _, total = map(node.get_input, range(7))
        heads, key_heads = node.get_attribute("num_heads"), node.get_attribute("kv_num_heads")
        size = past_keys.get_partial_shape()[3].get_length()
        window = node.get_attribute("local_window_size", 0)
        if window not in masks:
            masks[window] = _causal_mask(query, total, window)
        mask = masks[window]
        if node.get_input_size() > _BIAS:
            mask = ops.add(mask, node.get_input(_BIAS))
        keys = ops.concat([past_keys, _by_head(key, key_heads, size)], 2)
        values = ops.concat([past_values, _by_head(value, key_heads, size)], 2)
        shared = [_for_each_head(x, heads, key_heads, size) for x in (keys, values)]
        scale = np.array(node.get_attribute("scale"), np.float32)
        mixed = ops.scaled_dot_product_attention(_by_head(query, heads, size), *shared, mask, scale)
        merged = ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, heads * size], True)
        return [x.output(0) for x in (merged, keys, values)]

    return ConversionExtension("GroupQueryAttention", "com.microsoft", convert)


def _by_head(x: ov.Output, heads: int, size: int) -> ov.Node:
    return ops.transpose(ops.reshape(x, [0, 0, heads, size], True), [0, 2, 1, 3])


def _for_each_head(x: ov.Node, heads: int, key_heads: int, size: int) -> ov.Node:
    """Repeat the keys or values for the query heads. The fused kernel does not copy them."""
    if heads == key_heads:
        return x
    ones = np.ones((1, 1, heads // key_heads, 1, 1), np.float32)
    return ops.reshape(ops.multiply(ops.unsqueeze(x, 2), ones), [0, heads, -1, size], True)


def _causal_mask(query: ov.Output, total: ov.Output, window: int) -> ov.Node:
    """What is added to the scores, for queries that are the last of `total` tokens."""
    zero, one = np.int32(0), np.int32(1)
    length = ops.gather(ops.shape_of(query, "i32"), 1, 0)
    keys = ops.range(zero, total, one, "i32")
    queries = ops.range(ops.subtract(total, length), total, one, "i32")
    distances = ops.subtract(ops.reshape(queries, [1, 1, -1, 1], False), keys)
    is_seen = ops.greater_equal(distances, zero)
    if window:
        is_seen = ops.logical_and(is_seen, ops.less(distances, np.int32(window)))
    return ops.select(is_seen, np.float32(0), np.finfo(np.float32).min)
