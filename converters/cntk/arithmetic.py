"""Activations, arithmetic, reductions, products and the loss."""

from collections.abc import Callable

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .calls import Tensor, alike
from .table import OPERATORS

_UNARY = {op: op.lower() for op in ("Abs", "Cos", "Exp", "Log", "Relu", "Sigmoid", "Sin")} | {
    "Neg": "negate",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "plus",
    "Div": "element_divide",
    "Max": "element_max",
    "Min": "element_min",
    "Mul": "element_times",
    "Pow": "pow",
    "Sub": "minus",
}
_REDUCTIONS = {"ReduceMean": "reduce_mean", "ReduceSum": "reduce_sum"}


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(function)


def _binary(function: str) -> Callable[..., Tensor]:
    def apply(a: Tensor, b: Tensor, *, types: list[TensorType]) -> Tensor:
        a, b = alike(a, b)
        return (a if a.is_batched else b).made(function, a, b, shape=types[-1].shape)

    return apply


def _reduction(function: str) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axes: Ints, keepdims: bool, types: list[TensorType]) -> Tensor:
        x = x.along(*axes)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return x.apply(function, list(map(x.axis, axes)), shape=kept).reshape(types[-1].shape)

    return apply


for _make, _functions in ((_unary, _UNARY), (_binary, _BINARY), (_reduction, _REDUCTIONS)):
    for _op, _function in _functions.items():
        OPERATORS.register(_op)(_make(_function))


@OPERATORS.register("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return x.apply("leaky_relu", alpha)


@OPERATORS.register("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return x.apply("elu", alpha)


@OPERATORS.register("Clip")
def clip(x: Tensor, *, low: float, high: float) -> Tensor:
    return x.apply("clip", low, high)


@OPERATORS.register("Dropout")
def dropout(x: Tensor, *, ratio: float) -> Tensor:
    return x.apply("dropout", ratio)


def _along_an_axis(function: str) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int) -> Tensor:
        x = x.along(axis)
        return x.apply(function, x.axis(axis))

    return apply


OPERATORS.register("Softmax")(_along_an_axis("softmax"))
OPERATORS.register("LogSoftmax")(_along_an_axis("log_softmax"))


@OPERATORS.register("Gemm")
def dense(
    x: Tensor, w: Tensor, *bias: Tensor, transpose_b: bool, types: list[TensorType]
) -> Tensor:
    x = x.batched()
    w = w.whole()
    shape = types[-1].shape
    y = x.apply("times_transpose" if transpose_b else "times", w, shape=shape)
    return y.apply("plus", bias[0].whole()) if bias else y


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    count, classes = logits.shape
    hot = labels.reshape((count, 1)).batched().apply("one_hot", classes, shape=(count, 1, classes))
    each = logits.batched().apply(
        "cross_entropy_with_softmax", hot.reshape(logits.shape), shape=(count, 1)
    )
    return each.whole().apply("reduce_mean", shape=()).reshape(())
