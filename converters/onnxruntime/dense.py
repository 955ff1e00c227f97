"""Matrix products, dropout and the loss."""

import numpy as np

from .table import TRAINING, Call, in_both, unchanged

in_both("MatMul")(unchanged("MatMul"))


@in_both("Gemm")
def gemm(*operands: str, transpose_b: bool) -> Call:
    return Call("Gemm", operands, {"transB": int(transpose_b)})


@TRAINING.register("Dropout")
def dropout(x: str, *, ratio: float) -> Call:
    return Call("Dropout", (x, np.array(ratio, np.float32), np.array(True)), saved_outputs=1)


@in_both("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: str, labels: str) -> Call:
    return Call("SoftmaxCrossEntropyLoss", (logits, labels), saved_outputs=1)
