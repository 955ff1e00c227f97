"""Dense layers, activations and the loss."""

from mxnet import sym
from mxnet.symbol import Symbol

from .table import OPERATORS


@OPERATORS.register("Gemm")
def gemm(x: Symbol, w: Symbol, b: Symbol | None = None, *, transpose_b: bool) -> Symbol:
    w = w if transpose_b else sym.transpose(w)
    _, (shape,), _ = w.infer_shape()
    return sym.FullyConnected(x, w, b, num_hidden=shape[0], no_bias=b is None)


@OPERATORS.register("Relu")
def relu(x: Symbol) -> Symbol:
    # Unlike `sym.relu`, this one runs on oneDNN and fuses into a convolution.
    return sym.Activation(x, act_type="relu")


@OPERATORS.register("Dropout")
def dropout(x: Symbol, *, ratio: float) -> Symbol:
    return sym.Dropout(x, p=ratio)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Symbol, labels: Symbol) -> Symbol:
    return -sym.mean(sym.pick(sym.log_softmax(logits), labels))
