"""Activations, arithmetic, dense layers, the loss, and what moves entries."""

import math
from collections.abc import Callable
from typing import Any

from jpype import JClass

from samegraph.graph.model import TensorType
from samegraph.graph.shapes import broadcast

from .table import OPERATORS
from .vertices import Vertex, java, stored

_ACTIVATIONS = {
    "LeakyRelu": "LReLU",
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Softplus": "SoftPlus",
    "Tanh": "TanH",
}


def _activation(kind: str) -> Callable[..., Vertex]:
    def apply(x: Vertex, **alpha: float) -> Vertex:
        function = JClass(f"org.nd4j.linalg.activations.impl.Activation{kind}")(*alpha.values())
        # In inference this layer overwrites its input, whoever else reads that.
        x = x if x.net.may_overwrite or x.net.graph.training else x.reshape(x.shape)
        return x.into(java("layers.ActivationLayer")(function))

    return apply


for _op, _kind in _ACTIVATIONS.items():
    OPERATORS.register(_op)(_activation(_kind))
# Its gradient is wrong for any other alpha.
OPERATORS.register("Elu", when=lambda _, *, alpha: alpha == 1)(_activation("ELU"))


@OPERATORS.register("Softmax", when=lambda x, *, axis: axis == len(x.shape) - 1)
def softmax(x: Vertex, *, axis: int, types: list[TensorType]) -> Vertex:
    rows = x.reshape((types[0].size // x.shape[-1], x.shape[-1]))
    return _activation("Softmax")(rows).reshape(x.shape)


@OPERATORS.register("Dropout")
def dropout(x: Vertex, *, ratio: float) -> Vertex:
    if not ratio:
        return x.reshape(x.shape)
    return x.into(java("layers.DropoutLayer$Builder")(1 - ratio).build())


def _entry_by_entry(operation: str, by_number: str) -> Callable[[Vertex, Vertex], Vertex]:
    def apply(a: Vertex, b: Vertex) -> Vertex:
        shape = broadcast(a.shape, b.shape)
        for x, other in ((a, b), (b, a)):
            if x.shape == shape and other.number is not None:
                return x.into(java(f"graph.{by_number}")(other.number))
        rank = len(stored(shape))
        a, b = (
            x if len(stored(x.shape)) == rank else x.reshape((1,) * (rank - len(x.shape)) + x.shape)
            for x in (a, b)
        )
        kind = getattr(java("graph.ElementWiseVertex$Op"), operation)
        return a.into(java("graph.ElementWiseVertex")(kind), b, shape=shape)

    return apply


OPERATORS.register("Add")(_entry_by_entry("Add", "ShiftVertex"))
OPERATORS.register("Mul")(_entry_by_entry("Product", "ScaleVertex"))


@OPERATORS.register("Gemm")
def dense(
    x: Vertex, w: Vertex, *bias: Vertex, transpose_b: bool, types: list[TensorType]
) -> Vertex:
    shape = types[-1].shape
    layer = java("layers.DenseLayer$Builder")().hasBias(bool(bias)).nIn(x.shape[1]).nOut(shape[1])
    weights: dict[str, Any] = dict(zip("Wb", (w, *bias), strict=False))
    return x.into(layer.build(), shape=shape, is_transposed=not transpose_b, **weights)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Vertex, labels: Vertex) -> Vertex:
    column = labels.reshape((*labels.shape, 1))
    return logits.into(JClass("samegraph.CrossEntropy")(), column, shape=())


@OPERATORS.register("Concat")
def concat(*parts: Vertex, axis: int, types: list[TensorType]) -> Vertex:
    """MergeVertex joins only along the second axis, of a tensor with two to four axes."""
    shape = types[-1].shape
    join = java("graph.MergeVertex")()
    if axis == 1 and len(shape) in (2, 4):
        return parts[0].into(join, *parts[1:], shape=shape)
    rows = math.prod(shape[:axis])
    first, *rest = (part.reshape((rows, math.prod(part.shape[axis:]))) for part in parts)
    return first.into(join, *rest, shape=(rows, math.prod(shape[axis:]))).reshape(shape)
