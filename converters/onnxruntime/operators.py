"""The canonical operators as ONNX nodes, which most of them already are."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samegraph.graph.padding import Ints

from .table import OPERATORS, Call


def _unchanged(op_type: str) -> Callable[..., Call]:
    return lambda *operands, **attributes: Call(op_type, operands, attributes)


for _op in ("Add", "Concat", "GlobalAveragePool", "Mul", "Relu"):
    OPERATORS.register(_op)(_unchanged(_op))


@OPERATORS.register("Conv")
def conv(*operands: str, kernel: Ints, groups: int, filters: int, **window: Ints) -> Call:
    return Call("Conv", operands, {"kernel_shape": kernel, "group": groups, **window})


@OPERATORS.register("MaxPool")
def max_pool(x: str, *, kernel: Ints, **window: Ints) -> Call:
    return Call("MaxPool", (x,), {"kernel_shape": kernel, **window})


@OPERATORS.register("AveragePool")
def average_pool(x: str, *, kernel: Ints, strides: Ints) -> Call:
    # The gradient kernel reads `pads` without giving it a default.
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": (0, 0, 0, 0)}
    return Call("AveragePool", (x,), attributes)


@OPERATORS.register("BatchNormalization")
def batch_norm(*operands: str, training: bool, **attributes: Any) -> Call:
    # Always in inference form: the gradient builder switches it to batch statistics.
    return Call("BatchNormalization", operands, attributes)


@OPERATORS.register("Gemm")
def gemm(*operands: str, transpose_b: bool) -> Call:
    return Call("Gemm", operands, {"transB": int(transpose_b)})


@OPERATORS.register("Dropout")
def dropout(x: str, *, ratio: float) -> Call:
    return Call("Dropout", (x, np.array(ratio, np.float32), np.array(True)), saved_outputs=1)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: str, labels: str) -> Call:
    return Call("SoftmaxCrossEntropyLoss", (logits, labels), saved_outputs=1)


@OPERATORS.register("ReduceSum")
def reduce_sum(x: str) -> Call:
    return Call("ReduceSum", (x,), {"keepdims": 0})


@OPERATORS.register("Reshape")
def reshape(x: str, *, shape: Ints) -> Call:
    return Call("Reshape", (x, np.array(shape, np.int64)))
