"""Quantised operators, by their exact meaning: dequantise, compute, and quantise again.

Their integer tensors are held as float32 (see `stored_types.py`).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.model import Array
from samegraph.onnx_io.stored_types import INTEGER_RANGES, dtype_name, stored_as

from .elementwise import gemm, matrix_product
from .indexing import gather
from .recurrent import lstm
from .spatial import conv
from .table import READERS, reads
from .transformers import attention, embed_layer_norm


def _along(given: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shape a scale or zero point, which is per tensor, axis or block, to broadcast against `x`."""
    given = given.cast("float32")
    if given.size == 1:
        return given.reshape()
    axis = x.axis(axis)
    values = given.static()
    if block_size:
        values = values.take(np.arange(x.shape[axis]) // block_size, axis)
    elif values.ndim == 1:
        values = values.reshape(-1, *(1,) * (x.rank - axis - 1))
    return x.builder.constant(values)


def _is_stored(*tensors: Tensor | None) -> bool:
    """Whether the values of all these optional operands are in the file."""
    return all(each is None or each.value is not None for each in tensors)


def _weight(like: Tensor, values: Array) -> Tensor:
    values = np.asarray(values, np.float32)
    return like.builder.weight(like.builder.fresh_name(), values, is_constant=False)


def _centred(x: Tensor, zero_point: Tensor | None, axis: int = -1, block_size: int = 0) -> Tensor:
    """The integers minus their zero point."""
    if zero_point is None:
        return x.cast("float32")
    zeros = _along(zero_point, x, axis, block_size)
    if _is_stored(x, zero_point):
        return _weight(x, x.static() - zeros.static())
    return x.cast("float32") - zeros


def _dequantised(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = -1, block_size: int = 0
) -> Tensor:
    centred = _centred(x, zero_point, axis, block_size)
    scales = _along(scale, x, axis, block_size)
    if _is_stored(x, scale, zero_point):
        return _weight(x, centred.static() * scales.static())
    return centred * scales


def _rounded(x: Tensor) -> Tensor:
    return x.apply("Round", offset=0.0)


def _quantised(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: str | None,
    axis: int = -1,
    block_size: int = 0,
) -> Tensor:
    """Quantise to the zero point's dtype, or to `dtype` if there is no zero point."""
    dtype = dtype if zero_point is None else zero_point.stored_dtype
    if dtype not in INTEGER_RANGES:
        raise Unsupported(f"quantisation to {dtype} is not supported")
    low, high = INTEGER_RANGES[dtype]
    scales = _along(scale, x, axis, block_size)
    zeros = _along(zero_point or x.builder.constant(0.0), x, axis, block_size)
    if _is_stored(x, scale, zero_point):
        stored = np.rint(x.static().astype(np.float32) / scales.static()) + zeros.static()
        return stored_as(_weight(x, stored.clip(low, high)), dtype)
    integers = _rounded(x.cast("float32") / scales) + zeros
    return stored_as(integers.apply("Clip", low=float(low), high=float(high)), dtype)


@reads("QuantizeLinear")
@reads("com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    return _quantised(x, scale, zero_point, dtype_name(output_dtype) or "uint8", axis, block_size)


@reads("DequantizeLinear")
@reads("com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = _dequantised(x, scale, zero_point, axis, block_size)
    return stored_as(y, dtype_name(output_dtype) or scale.stored_dtype)


@reads("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    low = x.reduce("ReduceMin", range(x.rank), keepdims=False).apply("Min", 0)
    high = x.reduce("ReduceMax", range(x.rank), keepdims=False).apply("Max", 0)
    # ONNX leaves the scale of an all-zero tensor open, and ONNX Runtime makes it 1.
    scale = high.apply("Equal", low).where(1, (high - low) / 255)
    zero_point = stored_as(_rounded(-low / scale), "uint8")
    return [_quantised(x, scale, zero_point, None), stored_as(scale, "float32"), zero_point]


@reads("MatMulInteger")
def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _rounded(matrix_product(_centred(a, a_zero, -2), _centred(b, b_zero))).cast("int32")


@reads("ConvInteger")
def integer_conv(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return _rounded(conv(_centred(x, x_zero), _centred(w, w_zero, 0), **window)).cast("int32")


def _bias(integers: Tensor | None, x_scale: Tensor, w_scale: Tensor) -> Tensor | None:
    """An int32 bias, whose scale is that of the sum that it is added to."""
    if integers is None:
        return None
    return integers.cast("float32") * (x_scale.reshape() * w_scale.reshape(-1))


@reads("QLinearConv")
def quantised_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    images, filters = _dequantised(x, x_scale, x_zero), _dequantised(w, w_scale, w_zero, 0)
    y = conv(images, filters, _bias(bias, x_scale, w_scale), **window)
    return _quantised(y, y_scale, y_zero, None)


@reads("QLinearMatMul")
def quantised_product(*operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    y = matrix_product(_dequantised(a, a_scale, a_zero, -2), _dequantised(b, b_scale, b_zero))
    return _quantised(y, y_scale, y_zero, None, -2)


@reads("com.microsoft.QGemm")
def quantised_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, right = _dequantised(a, a_scale, a_zero), _dequantised(b, b_scale, b_zero, 1 - transB)
    y = gemm(left, right, _bias(bias, a_scale, b_scale), transA=transA, transB=transB) * alpha
    if y_scale is None:
        return stored_as(y, "float32")
    return _quantised(y, y_scale, y_zero, a.stored_dtype)


def _reads_unary(op_type: str) -> None:
    """Register the quantised form of an operator with one input."""

    @reads(f"com.microsoft.QLinear{op_type}")
    def read(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        **attributes: Any,
    ) -> Tensor:
        if attributes.pop("channels_last", 0):
            raise Unsupported("channels_last is not supported")
        y = READERS[op_type](_dequantised(x, x_scale, x_zero), **attributes)
        return _quantised(y, y_scale, y_zero, x.stored_dtype)


def _reads_joining(op_type: str, join: Callable[..., Tensor], leading: int = 0) -> None:
    """Register an operator on two quantised inputs, which follow `leading` plain ones."""

    @reads(f"com.microsoft.QLinear{op_type}")
    def read(*operands: Any) -> Tensor:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, *optional = operands[leading:]
        y_zero = optional[0] if optional else None
        first, second = _dequantised(a, a_scale, a_zero), _dequantised(b, b_scale, b_zero)
        return _quantised(join(*operands[:leading], first, second), y_scale, y_zero, a.stored_dtype)


for _op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    _reads_unary(_op)
_reads_joining("Add", Tensor.__add__)
_reads_joining("Mul", Tensor.__mul__)
_reads_joining("Where", Tensor.where, leading=1)


@reads("com.microsoft.QLinearConcat")
def quantised_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = list(map(_dequantised, triples[::3], triples[1::3], triples[2::3]))
    return _quantised(concat(parts, parts[0].axis(axis)), y_scale, y_zero, None)


@reads("com.microsoft.MatMulIntegerToFloat")
def integer_product_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = matrix_product(_dequantised(a, a_scale, a_zero), _dequantised(b, b_scale, b_zero))
    return stored_as(y if bias is None else y + bias, b_scale.stored_dtype)


@reads("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    integers, a_scale, a_zero = dynamic_quantize(a)
    return integer_product_to_float(integers, b, a_scale, b_scale, a_zero, b_zero, bias)


@reads("com.microsoft.QAttention")
def quantised_attention(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    values, weights = _dequantised(x, x_scale, x_zero), _dequantised(w, w_scale, w_zero)
    results = attention(values, weights, bias, mask, past, **attributes)
    return [stored_as(result, bias.stored_dtype) for result in results]


@reads("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    tokens: Tensor, segments: Tensor | None, *operands: Any, **attributes: Any
) -> list[Tensor]:
    """`operands` are three tables, the norm's two weights, a mask, five scales and zero points."""
    weights, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    word, position, segment, gain, shift = (
        weight and _dequantised(weight, scale, zero)
        for weight, scale, zero in zip(weights, scales, zeros, strict=True)
    )
    tables = word, position, segment
    y, lengths, _ = embed_layer_norm(tokens, segments, *tables, gain, shift, mask, **attributes)
    return [stored_as(y, "float32"), lengths]


@reads("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Tensor, w: Tensor, r: Tensor, *others: Any, output_count: int, **attributes: Any
) -> Any:
    """Read it as an LSTM with dequantised weights. Its kernel also quantises each step's inputs."""
    *usual, w_scale, w_zero, r_scale, r_zero = others

    def weights(integers: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        scales, zeros = (
            each.static().reshape(len(each.static()), 1, -1) for each in (scale, zero_point)
        )
        return _weight(x, ((integers.static() - zeros) * scales).transpose(0, 2, 1))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(x, w, r, *usual, output_count=output_count, **attributes)


def _unpacked(packed: Array, bits: int) -> Array:
    """Split each byte of the last axis into unsigned integers, the lowest bits first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"{bits} bits are not supported")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    parts = (packed.astype(np.uint8)[..., None] >> shifts) & (2**bits - 1)
    return np.asarray(parts.reshape(*packed.shape[:-1], -1), np.float32)


@reads("com.microsoft.MatMulNBits")
def packed_product(
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """Multiply by the dequantised weights. `accuracy_level` does not change the meaning."""
    if group_indices is not None:
        raise Unsupported("g_idx is not supported")
    scales = scale.static().reshape(N, -1, 1)
    blocks = scales.shape[1]
    zeros = np.full((N, blocks), 2 ** (bits - 1), np.float32)
    if zero_point is not None:
        zeros = zero_point.static().reshape(N, -1)
        if zero_point.stored_dtype == "uint8":
            zeros = _unpacked(zeros, bits)[:, :blocks]
    integers = _unpacked(b.static().reshape(N, blocks, -1), bits)
    weights = ((integers - zeros[..., None]) * scales).reshape(N, -1)[:, :K]
    y = matrix_product(a, _weight(a, weights.T))
    return y if bias is None else y + bias


@reads("com.microsoft.GatherBlockQuantized")
def quantised_gather(
    table: Tensor,
    indices: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    if table.stored_dtype == "uint8":
        zeros = np.full(scale.shape, 2 ** (bits - 1), np.float32)
        if zero_point is not None:
            zeros = _unpacked(zero_point.static(), bits)[..., : scale.shape[-1]]
        zero_point = _weight(table, zeros)
        table = _weight(table, _unpacked(table.static(), bits))
    rows = _dequantised(table, scale, zero_point, quantize_axis, block_size)
    return stored_as(gather(rows, indices, axis=gather_axis), scale.stored_dtype)
