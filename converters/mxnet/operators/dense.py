"""Matrix products, dropout and the loss."""

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.model import TensorType

from ..storage import expanded
from ..table import OPERATORS


@OPERATORS.register("FullyConnected")
def fully_connected(
    x: Symbol, w: Symbol, b: Symbol | None = None, *, turns_weight: bool, types: list[TensorType]
) -> Symbol:
    w = sym.transpose(w) if turns_weight else w
    width = types[-1].shape[-1]
    return sym.FullyConnected(x, w, b, num_hidden=width, no_bias=b is None, flatten=False)


@OPERATORS.register("Gemm")
def gemm(x: Symbol, w: Symbol, b: Symbol | None = None, *, transpose_b: bool) -> Symbol:
    y = sym.dot(x, w, transpose_b=transpose_b)
    return y if b is None else sym.broadcast_add(y, b)


@OPERATORS.register("MatMul")
def matrix_product(a: Symbol, b: Symbol, *, types: list[TensorType]) -> Symbol:
    left, right, result = (kind.shape for kind in types)
    if len(right) == 2:
        return sym.dot(a, b)
    batch = result[:-2]
    return sym.batch_dot(
        expanded(a, left, batch + left[-2:]), expanded(b, right, batch + right[-2:])
    )


OPERATORS.register("AttentionScores")(sym.contrib.interleaved_matmul_selfatt_qk)
OPERATORS.register("AttentionMix")(sym.contrib.interleaved_matmul_selfatt_valatt)


@OPERATORS.register("Dropout")
def dropout(x: Symbol, *, ratio: float) -> Symbol:
    return sym.Dropout(x, p=ratio)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Symbol, labels: Symbol) -> Symbol:
    return -sym.mean(sym.pick(sym.log_softmax(logits), labels))
