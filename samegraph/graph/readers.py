"""One function per ONNX operator, which resolves its defaults into a canonical node."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from samegraph.errors import Unsupported
from samegraph.graph.folding import constant
from samegraph.graph.padding import Ints, ceil_mode_pads, same_pads, spans

Reading = tuple[str, list[ir.Value], dict[str, Any]]
"""The canonical operator, its operands and its attributes."""


def shape_of(value: ir.Value) -> tuple[int, ...]:
    if value.shape is None or not value.shape.is_static():
        raise Unsupported(f"the shape of {value.name} is not fixed by the batch size")
    return tuple(value.shape.numpy())


def as_written(number: float) -> float:
    """Undo ONNX's rounding to float32: an epsilon of 1e-5 must be 1e-5 to agree in float64."""
    return float(str(np.float32(number)))


def _window(
    x: ir.Value,
    kernel: Ints,
    strides: Ints = (1, 1),
    dilations: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> dict[str, Any]:
    sizes = shape_of(x)[2:]
    if len(sizes) != 2:
        raise Unsupported("only two spatial axes are supported")
    window = spans(kernel, dilations)
    if auto_pad.startswith("SAME"):
        pads = same_pads(sizes, window, strides, upper=auto_pad == "SAME_UPPER")
    elif ceil_mode and auto_pad == "NOTSET":
        pads = ceil_mode_pads(sizes, window, strides, pads)
    return {"kernel": tuple(kernel), "strides": tuple(strides), "pads": tuple(pads)}


def _conv(
    x: ir.Value,
    w: ir.Value,
    b: ir.Value | None = None,
    *,
    group: int = 1,
    dilations: Ints = (1, 1),
    kernel_shape: Ints = (),
    **window: Any,
) -> Reading:
    filters, _, *kernel = shape_of(w)
    resolved = _window(x, kernel, dilations=dilations, **window)
    resolved.update(dilations=tuple(dilations), groups=group, filters=filters)
    return "Conv", [x, w, b], resolved


def _pool_window(
    x: ir.Value, *, kernel_shape: Ints, dilations: Ints = (1, 1), **window: Any
) -> dict[str, Any]:
    if any(step != 1 for step in dilations):
        raise Unsupported("dilated pooling is not supported")
    return _window(x, kernel_shape, **window)


def _max_pool(x: ir.Value, *, storage_order: int = 0, **window: Any) -> Reading:
    return "MaxPool", [x], _pool_window(x, **window)


def _average_pool(x: ir.Value, *, count_include_pad: int = 0, **window: Any) -> Reading:
    resolved = _pool_window(x, **window)
    if any(resolved.pop("pads")):
        raise Unsupported("padded average pooling is not supported")
    if resolved["kernel"] == shape_of(x)[2:]:
        return "GlobalAveragePool", [x], {}
    if resolved["kernel"] == resolved["strides"] == (1, 1):
        return "Identity", [x], {}
    return "AveragePool", [x], resolved


def _reduce_mean(
    x: ir.Value,
    axes_input: ir.Value | None = None,
    *,
    axes: Ints = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Reading:
    rank, given = len(shape_of(x)), constant(axes_input)
    reduced = {int(axis) % rank for axis in (axes if given is None else given)}
    if rank != 4 or reduced != {2, 3} or not keepdims:
        raise Unsupported("only a mean that is a global average pool is supported")
    return "GlobalAveragePool", [x], {}


def _batch_norm(
    *operands: ir.Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Reading:
    if len(shape_of(operands[0])) != 4:
        raise Unsupported("only batch norm over images is supported")
    attributes = {"epsilon": epsilon, "momentum": momentum, "training": True}
    return "BatchNormalization", list(operands), attributes


def _dropout(x: ir.Value, ratio: ir.Value | None = None, *_: ir.Value, seed: int = 0) -> Reading:
    given = constant(ratio)
    rate = 0.5 if given is None else as_written(float(given))
    return ("Dropout", [x], {"ratio": rate}) if rate else ("Identity", [x], {})


def _gemm(
    *operands: ir.Value, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Reading:
    is_row_bias = len(operands) == 2 or shape_of(operands[2]) == (
        shape_of(operands[1])[1 - transB],
    )
    if alpha != 1 or beta != 1 or transA or not is_row_bias:
        raise Unsupported("only a Gemm that is a dense layer is supported")
    return "Gemm", list(operands), {"transpose_b": bool(transB)}


def _concat(*operands: ir.Value, axis: int) -> Reading:
    return "Concat", list(operands), {"axis": axis % len(shape_of(operands[0]))}


def _reshape(x: ir.Value, *_: ir.Value, **__: int) -> Reading:
    return "Reshape", [x], {}  # the caller takes the shape from the output


def _plain(op: str) -> Callable[..., Reading]:
    return lambda *operands: (op, list(operands), {})


def _same_shapes(op: str) -> Callable[..., Reading]:
    def read(a: ir.Value, b: ir.Value) -> Reading:
        if shape_of(a) != shape_of(b):
            raise Unsupported("broadcasting is not supported")
        return op, [a, b], {}

    return read


READERS: dict[str, Callable[..., Reading]] = {
    "Add": _same_shapes("Add"),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Conv": _conv,
    "Dropout": _dropout,
    "Flatten": _reshape,
    "Gemm": _gemm,
    "GlobalAveragePool": _plain("GlobalAveragePool"),
    "Identity": _plain("Identity"),
    "MaxPool": _max_pool,
    "Mul": _same_shapes("Mul"),
    "ReduceMean": _reduce_mean,
    "Relu": _plain("Relu"),
    "Reshape": _reshape,
}
