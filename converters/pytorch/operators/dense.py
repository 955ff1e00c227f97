"""Matrix products, dropout and the loss."""

import torch
from torch import Tensor
from torch.nn import functional

from ..table import OPERATORS

OPERATORS.register("MatMul")(torch.matmul)


@OPERATORS.register("Gemm")
def gemm(x: Tensor, w: Tensor, b: Tensor | None = None, *, transpose_b: bool) -> Tensor:
    return functional.linear(x, w if transpose_b else w.t(), b)


@OPERATORS.register("Dropout")
def dropout(x: Tensor, *, ratio: float) -> Tensor:
    return functional.dropout(x, ratio, training=True)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels)
