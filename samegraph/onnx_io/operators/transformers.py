"""The fused operators that ONNX Runtime's optimiser and model builder put into transformers.

Inside attention, tensors have the axes (batch, heads, sequence, head size).
"""

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.padding import Ints

from .attention import merge_heads, rotated, scaled_scores, split_heads
from .elementwise import matrix_product
from .norms import layer_norm, rms_norm
from .table import reads

_HIDDEN = -1e30  # a score that softmax turns into exactly zero
_USUAL_EPSILON = 1e-12

reads("SimplifiedLayerNormalization")(rms_norm)
reads("com.microsoft.Gelu")(lambda x: x.apply("Gelu", approximate="none"))
reads("com.microsoft.BiasGelu")(lambda x, bias: (x + bias).apply("Gelu", approximate="none"))
reads("com.microsoft.QuickGelu")(lambda x, *, alpha=1.702: x * (x * alpha).apply("Sigmoid"))


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


def _refuse(**features: object) -> None:
    """Raise `Unsupported` if the node uses any of these inputs or attributes."""
    for name, value in features.items():
        if value:
            raise Unsupported(f"{name} is not supported")


@reads("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _plus(x, bias).apply("Gelu", approximate="tanh")


@reads("com.microsoft.FusedMatMul")
def fused_product(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, is_transposed: int, has_rows_first: int) -> Tensor:
        axes = list(range(x.rank))
        if has_rows_first:
            axes = [*axes[1:-1], 0, axes[-1]]
        if is_transposed:
            axes[-2:] = reversed(axes[-2:])
        return x.transpose(*axes)

    return (
        matrix_product(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha
    )


@reads("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _USUAL_EPSILON,
) -> list[Tensor | None]:
    total = _plus(x + skip, bias)
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], None, None, total]


@reads("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = _USUAL_EPSILON,
) -> list[Tensor | None]:
    total = _plus(x + skip, bias)
    return [rms_norm(total, scale, epsilon=epsilon), None, None, total]


@reads("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = _USUAL_EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    batch, length = tokens.shape
    total = token_table.take(tokens.cast("int64"), 0)
    total += position_table.take(positions.cast("int64") if positions else np.arange(length), 0)
    if segments and segment_table:
        total += segment_table.take(segments.cast("int64"), 0)
    lengths = tokens.builder.full((batch,), 0, "int32")
    if mask:
        lengths = mask.apply("Equal", 1).cast("int32").reduce("ReduceSum", [1], keepdims=False)
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total]


def _weighted(scores: Tensor, value: Tensor) -> Tensor:
    return merge_heads(matrix_product(scores.apply("Softmax", axis=3), value))


def _visible_keys(mask: Tensor, batch: int, total: int) -> Tensor:
    """Turn a mask of ones, of lengths, or of ends and then starts, into booleans for the scores."""
    mask = mask.cast("int64")
    if mask.rank in (2, 3):
        return mask.builder.add("Less", 0, mask).reshape(batch, 1, -1, mask.shape[-1])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Unsupported("this form of mask is not supported")
    ends, *starts = mask.reshape(-1, 1, 1, 1).split(mask.size // batch, 0)
    keys = mask.builder.arange(total)
    visible = keys.apply("Less", ends)
    return visible.apply("And", starts[0].apply("LessOrEqual", keys)) if starts else visible


def _masked(scores: Tensor, mask: Tensor | None, filter_value: float, is_causal: int) -> Tensor:
    batch, _, length, total = scores.shape
    if mask:
        zero = scores.builder.constant(0, "float32")
        scores += _visible_keys(mask, batch, total).where(zero, filter_value)
    if is_causal and length > 1:
        earlier = scores.builder.constant(np.tri(length, total, total - length, bool))
        scores = earlier.where(scores, _HIDDEN)
    return scores


@reads("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = _plus(matrix_product(x, weights), bias)
    ends = np.cumsum([0, *(qkv_hidden_sizes or [weights.shape[1] // 3] * 3)]).tolist()
    query, key, value = (
        split_heads(projected.part(2, ends[n], ends[n + 1]), num_heads) for n in range(3)
    )
    if past:
        past_key, past_value = (part.reshape(*past.shape[1:]) for part in past.split(2, 0))
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    scores = _plus(scaled_scores(query, key, scale), score_bias)
    y = _weighted(_masked(scores, mask, mask_filter_value, unidirectional), value)
    if key.shape != value.shape:
        return [y]
    return [y, concat([key.reshape(1, *key.shape), value.reshape(1, *value.shape)], 0)]


@reads("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    scale: float = 0,
) -> list[Tensor]:
    width = query.shape[-1]
    ends = [0, width, 2 * width, bias.size if bias else 0]
    operands = [query, key, value]
    for index, x in enumerate(operands):
        # A key or value with four axes has been projected and split into heads before.
        if x.rank == 3:
            own_bias = bias and bias.part(0, ends[index], ends[index + 1])
            operands[index] = split_heads(_plus(x, own_bias), num_heads)
    query, key, value = operands
    if past_key and past_value:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    scores = _plus(scaled_scores(query, key, scale), score_bias)
    return [_weighted(_masked(scores, mask, mask_filter_value, unidirectional), value), key, value]


def rotated_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotate the heads' features by the angles of these (batch, sequence) positions."""
    return rotated(x, cos.take(positions, 0), sin.take(positions, 0), interleaved)


@reads("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    heads = x
    if x.rank == 3:
        count = num_heads if rotary_embedding_dim else x.shape[2] // (2 * cos.shape[1])
        heads = split_heads(x, count)
    if rotary_embedding_dim:
        cos, sin = (table.part(1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    if positions.size == 1:  # the position of the first token
        positions = positions.reshape(1, 1) + x.builder.arange(heads.shape[2])
    y = rotated_at(heads, positions, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y


def _appended(past: Tensor | None, new: Tensor, positions: Tensor, length: int) -> Tensor:
    """Write the new keys or values into a cache of this length, which is zero after them."""
    slots = new.builder.arange(length).reshape(length, 1)
    positions = positions.reshape(-1, 1, 1, new.shape[2])
    index = (slots - positions.part(3, 0, 1)).reshape(-1, length)
    rows = new.transpose(0, 2, 1, 3).reshape(-1, new.shape[1], new.shape[3])
    firsts = np.arange(new.shape[0]).reshape(-1, 1) * new.shape[2]
    inside = index.apply("Max", 0).apply("Min", new.shape[2] - 1)
    is_new = index.apply("Equal", inside).reshape(-1, 1, length, 1)
    cache = is_new.where(rows.take(inside + firsts, 0).transpose(0, 2, 1, 3), 0)
    if past is None or not past.size:
        return cache
    is_past = index.apply("Less", 0).reshape(-1, 1, length, 1)
    return is_past.where(past.pad((0, 0), (length - past.shape[2], 0)), cache)


def query_key_and_value(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, key_heads: int
) -> list[Tensor]:
    """Split GroupQueryAttention's operands into heads. The query may hold all three."""
    if key and value:
        return [split_heads(query, heads), *(split_heads(x, key_heads) for x in (key, value))]
    packed = split_heads(query, heads + 2 * key_heads)
    return [packed.part(1, 0, heads), *packed.part(1, heads, packed.shape[1]).split(2, 1)]


@reads("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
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
    """Causal attention over a cache, in which several query heads share a key and value head."""
    _refuse(smooth_softmax=smooth_softmax == 1)
    query, key, value = query_key_and_value(query, key, value, num_heads, kv_num_heads)
    batch, _, length, _ = query.shape
    (total,) = total_length.ints()
    last = last_positions.cast("int64").reshape(batch, 1)
    # The first prompt starts at position 0, and may be padded on the right.
    positions = query.builder.arange(length).expand(batch, length)
    if total != length:
        positions += last + (1 - length)
    if do_rotary and cos and sin:
        query, key = (rotated_at(x, positions, cos, sin, rotary_interleaved) for x in (query, key))
    total = max(total, past_key.shape[2] if past_key else 0)
    key = _appended(past_key, key, positions, total)
    value = _appended(past_value, value, positions, total)
    shared = np.arange(num_heads) // (num_heads // kv_num_heads)
    scores = scaled_scores(query, key.take(shared, 1), scale)
    if softcap:
        scores = (scores / softcap).apply("Tanh") * softcap
    distance = positions.apply("Min", last).reshape(batch, 1, length, 1) - query.builder.arange(
        total
    )
    visible = distance.builder.add("LessOrEqual", 0, distance)
    if local_window_size >= 0:
        visible = visible.apply("And", distance.apply("Less", local_window_size))
    return [_weighted(visible.where(scores, _HIDDEN), value.take(shared, 1)), key, value]
