"""Activations, arithmetic, dense layers and the loss."""

from collections.abc import Callable
from typing import Any

from samegraph.errors import Unsupported
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import broadcast

from .net import Blob
from .table import OPERATORS
from .tensors import expand

_PLAIN = {
    "Abs": "AbsVal",
    "Exp": "Exp",
    "Log": "Log",
    "Sigmoid": "Sigmoid",
    "Softplus": "BNLL",
    "Tanh": "TanH",
}


def _plain(kind: str) -> Callable[[Blob], Blob]:
    return lambda x: x.layer(kind)


for _op, _kind in _PLAIN.items():
    OPERATORS.register(_op)(_plain(_kind))


@OPERATORS.register("Relu")
def relu(x: Blob) -> Blob:
    return x.layer("ReLU", in_place=x.net.may_overwrite)


@OPERATORS.register("LeakyRelu")
def leaky_relu(x: Blob, *, alpha: float) -> Blob:
    return x.layer("ReLU", relu_param={"negative_slope": alpha})


@OPERATORS.register("Elu")
def elu(x: Blob, *, alpha: float) -> Blob:
    return x.layer("ELU", elu_param={"alpha": alpha})


@OPERATORS.register("Softmax")
def softmax(x: Blob, *, axis: int) -> Blob:
    return x.layer("Softmax", softmax_param={"axis": axis})


@OPERATORS.register("Dropout")
def dropout(x: Blob, *, ratio: float) -> Blob:
    return x.layer("Dropout", dropout_param={"dropout_ratio": ratio})


@OPERATORS.register("Pow")
def power(x: Blob, exponent: Blob) -> Blob:
    if exponent.number is None:
        raise Unsupported("Caffe's exponent must be one fixed number")
    shape = broadcast(x.shape, exponent.shape)
    return expand(x, shape=shape).layer("Power", power_param={"power": exponent.number})


def _entry_by_entry(operation: bytes, a: Blob, b: Blob) -> Blob:
    a, b = (expand(x, shape=broadcast(a.shape, b.shape)) for x in (a, b))
    return a.layer("Eltwise", b, eltwise_param={"operation": operation})


def _broadcasting(operation: bytes, kind: str, of_power: str) -> Callable[[Blob, Blob], Blob]:
    """Make a broadcasting operator. `kind` is the layer that broadcasts over adjacent axes."""

    def apply(a: Blob, b: Blob) -> Blob:
        shape = broadcast(a.shape, b.shape)
        if a.shape != shape or (b.shape == shape and a.number is not None):
            a, b = b, a
        if a.shape == shape and b.number is not None:
            return a.layer("Power", power_param={of_power: b.number})
        aligned = (1,) * (len(shape) - len(b.shape)) + b.shape
        varying = [axis for axis, size in enumerate(aligned) if size > 1]
        run = slice(varying[0], varying[-1] + 1) if varying else None
        if run and b.shape != a.shape == shape and aligned[run] == shape[run]:
            settings: dict[str, Any] = {f"{kind.lower()}_param": {"axis": run.start}}
            return a.layer(kind, b.reshape(shape[run]), **settings)
        return _entry_by_entry(operation, a, b)

    return apply


OPERATORS.register("Add")(_broadcasting(b"SUM", "Bias", "shift"))
OPERATORS.register("Mul")(_broadcasting(b"PROD", "Scale", "scale"))
OPERATORS.register("Max")(lambda a, b: _entry_by_entry(b"MAX", a, b))


@OPERATORS.register("Gemm")
def dense(x: Blob, *weights: Blob, transpose_b: bool, types: list[TensorType]) -> Blob:
    shape = types[-1].shape
    settings = {"num_output": shape[1], "bias_term": len(weights) > 1, "transpose": not transpose_b}
    return x.layer("InnerProduct", shape=shape, weights=weights, inner_product_param=settings)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Blob, labels: Blob) -> Blob:
    # The graph says what the loss is; by itself this layer would make itself one.
    loss = logits.layer("SoftmaxWithLoss", labels, shape=(), loss_weight=0)
    return loss.reshape(())
