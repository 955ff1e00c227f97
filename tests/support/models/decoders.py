"""Small ONNX decoders in the conventions of optimum and of onnxruntime-genai."""

import numpy as np
import onnx
from onnx import helper

from tests.support.models.networks import normal, parsed

VOCABULARY, WIDTH, POSITIONS = 50, 32, 40
_CACHE = 'float[batch, {0}, past, 16] "past_key_values.0.key", float[batch, {0}, past, 16] "past_key_values.0.value"'  # noqa: E501
_OUTPUTS = f"""(float[batch, tokens, {VOCABULARY}] logits,
    float[batch, H, total, 16] "present.0.key", float[batch, H, total, 16] "present.0.value")"""
_TOKENS = "int64[batch, tokens] input_ids, int64[batch, total] attention_mask"
_PROJECTIONS = "q = MatMul(x, to_query)  k = MatMul(x, to_key)  v = MatMul(x, to_value)"
_HEAD = "sum = Add(x, mixed)  hidden = Tanh(sum)  logits = MatMul(hidden, to_logits)"
_GROWING = f"""
    words = Gather(word_table, input_ids)  places = Gather(position_table, position_ids)
    x = Add(words, places)  {_PROJECTIONS}
    q4 = Reshape(q, by_head)  query = Transpose<perm=[0, 2, 1, 3]>(q4)
    k4 = Reshape(k, by_head)  key = Transpose<perm=[0, 2, 1, 3]>(k4)
    v4 = Reshape(v, by_head)  value = Transpose<perm=[0, 2, 1, 3]>(v4)
    keys = Concat<axis=2>("past_key_values.0.key", key)
    values = Concat<axis=2>("past_key_values.0.value", value)
    "present.0.key" = Identity(keys)  "present.0.value" = Identity(values)
    past_shape = Shape("past_key_values.0.key")  start = Gather(past_shape, two)
    shape = Shape(keys)  end = Gather(shape, two)
    key_positions = Range(zero, end, one)  own = Range(start, end, one)
    query_positions = Unsqueeze(own, second_axis)
    is_earlier = LessOrEqual(key_positions, query_positions)
    mask4 = Unsqueeze(attention_mask, middle_axes)  is_token = Cast<to=9>(mask4)
    is_seen = And(is_earlier, is_token)
    turned = Transpose<perm=[0, 1, 3, 2]>(keys)  scores = MatMul(query, turned)
    masked = Where(is_seen, scores, hidden_score)  shares = Softmax<axis=3>(masked)
    heads = MatMul(shares, values)  by_token = Transpose<perm=[0, 2, 1, 3]>(heads)
    mixed = Reshape(by_token, merged)  {_HEAD}"""
# Each is a part of the text above, and what replaces it.
FILE_FAULTS = {
    "keys and values swapped": (
        'Identity(keys)  "present.0.value" = Identity(values)',
        'Identity(values)  "present.0.value" = Identity(keys)',
    ),
    "a causal mask aligned to the first key": (
        "own = Range(start, end, one)",
        "count = Sub(end, start)  own = Range(zero, count, one)",
    ),
}
_POSITIONS_FROM_THE_CACHE = """cache_shape = Shape("past_key_values.0.key")
    first = Gather(cache_shape, two)  token_shape = Shape(input_ids)
    length = Gather(token_shape, one)  last = Add(first, length)
    position_ids = Range(first, last, one)"""


def _weights(key_width):
    widths = {"query": WIDTH, "key": key_width, "value": key_width, "logits": VOCABULARY}
    dense = {
        f"to_{name}": normal(WIDTH, width, seed=seed) / 8
        for seed, (name, width) in enumerate(widths.items())
    }
    return dense | {"word_table": normal(VOCABULARY, WIDTH)}


def growing(path, fault=None, has_positions=True, is_merged=False, dtype="float32"):
    """A decoder that appends to its cache with Concat."""
    body = _GROWING.replace(*FILE_FAULTS[fault]) if fault else _GROWING
    inputs = f"{_TOKENS}, {_CACHE.format(2)}"
    if has_positions:
        inputs += ", int64[batch, tokens] position_ids"
    else:
        body = _POSITIONS_FROM_THE_CACHE + body
    if is_merged:
        inputs += ", bool[1] use_cache_branch"
        body = _merged(body)
    constants = {
        **{name: np.int64(n) for n, name in enumerate(("zero", "one", "two"))},
        "by_head": np.int64([0, 0, 2, 16]),
        "merged": np.int64([0, 0, WIDTH]),
        "second_axis": np.int64([1]),
        "middle_axes": np.int64([1, 2]),
        "hidden_score": np.finfo(dtype).min,
    }
    weights = _weights(WIDTH) | {"position_table": normal(POSITIONS, WIDTH)}
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    text = f"g ({inputs}) => {_OUTPUTS} {{ {body} }}"
    if dtype == "float16":
        text = text.replace("float[", "float16[")
    return parsed(path, text, **weights, **constants)


def _merged(with_cache):
    """Two branches, of which the first ignores the cache."""
    without = with_cache.replace('Concat<axis=2>("past_key_values.0.key", ', "Identity(")
    without = without.replace('Concat<axis=2>("past_key_values.0.value", ', "Identity(")
    branches = [
        f"{name} () => (float[A, B, C] y, float[A, D, E, F] new_keys, float[A, D, E, F] new_values)"
        + " { "
        + body.replace(" logits =", " y =")
        .replace('"present.0.key"', "new_keys")
        .replace('"present.0.value"', "new_values")
        + " }"
        for name, body in (("with_cache", with_cache), ("without_cache", without))
    ]
    return f"""logits, "present.0.key", "present.0.value" = If(use_cache_branch)
        <then_branch = {branches[0]}, else_branch = {branches[1]}>"""


def in_place(path, has_four_bits=False, value_scale=1):
    """A decoder whose GroupQueryAttention rotates its operands, and can write in place."""
    body = f"""x = Gather(word_table, input_ids)  {_PROJECTIONS}
        counts = ReduceSum<keepdims=0>(attention_mask, second_axis)  lasts = Sub(counts, one)
        last_positions = Cast<to=6>(lasts)  shape = Shape(attention_mask)
        length = Gather(shape, one)  total = Cast<to=6>(length)
        mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads=2, kv_num_heads=1, do_rotary=1>
            (q, k, v, "past_key_values.0.key", "past_key_values.0.value", last_positions, total,
             cos, sin)
        {_HEAD}"""
    angles = np.outer(np.arange(POSITIONS), 0.5 ** np.arange(8)).astype(np.float32)
    weights = _weights(16) | {"cos": np.cos(angles), "sin": np.sin(angles)}
    weights["to_value"] *= value_scale
    if has_four_bits:
        attributes = f"K={WIDTH}, N={WIDTH}, bits=4, block_size={WIDTH}, accuracy_level=4"
        product = f"com.microsoft.MatMulNBits<{attributes}>(x, to_query, scales)"
        body = body.replace("MatMul(x, to_query)", product)
        weights["to_query"] = np.random.default_rng(0).integers(256, size=(WIDTH, 1, 16), dtype="B")
        weights["scales"] = np.full(WIDTH, 0.03, np.float32)
    cache = _CACHE.format(1).replace("16", "head_size")
    text = f"g ({_TOKENS}, {cache}) => {_OUTPUTS} {{ {body} }}"
    model = onnx.load(parsed(path, text, one=np.int64(1), second_axis=np.int64([1]), **weights))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path
