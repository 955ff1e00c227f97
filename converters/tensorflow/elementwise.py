"""Arithmetic, logic and activations."""

import itertools
from typing import Any

import tensorflow as tf

from samegraph.graph.model import TensorType

from .table import OPERATORS

_UNARY = {
    "Abs": tf.abs,
    "Cast": tf.cast,
    "Ceil": tf.math.ceil,
    "Cos": tf.cos,
    "Erf": tf.math.erf,
    "Exp": tf.exp,
    "Floor": tf.floor,
    "IsNaN": tf.math.is_nan,
    "Log": tf.math.log,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Relu": tf.nn.relu,
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Softplus": tf.nn.softplus,
    "Sqrt": tf.sqrt,
    "Tanh": tf.tanh,
}
_BROADCASTING = {
    "Add": tf.add,
    "And": tf.logical_and,
    "Equal": tf.equal,
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Max": tf.maximum,
    "Min": tf.minimum,
    "Mul": tf.multiply,
    "Or": tf.logical_or,
    "Pow": tf.pow,
    "Sub": tf.subtract,
    "Where": tf.where,
}


def broadcasts(*operands: TensorType, **_: Any) -> bool:
    """The kernels merge neighbouring axes that broadcast alike, and then take five at most."""
    columns = itertools.zip_longest(*(kind.shape[::-1] for kind in operands), fillvalue=1)
    patterns = ([size == 1 for size in column] for column in columns if max(column) > 1)
    return len(list(itertools.groupby(patterns))) <= 5


for _op, _function in _UNARY.items():
    OPERATORS.register(_op)(_function)
for _op, _function in _BROADCASTING.items():
    OPERATORS.register(_op, when=broadcasts)(_function)


@OPERATORS.register("Div", when=broadcasts)
def divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.realdiv(a, b) if a.dtype.is_floating else tf.truncatediv(a, b)


@OPERATORS.register("Clip")
def clip(x: tf.Tensor, *, low: float, high: float) -> tf.Tensor:
    return tf.nn.relu6(x) if (low, high) == (0, 6) else tf.minimum(tf.maximum(x, low), high)


@OPERATORS.register("Gelu")
def gelu(x: tf.Tensor, *, approximate: str) -> tf.Tensor:
    return tf.nn.gelu(x, approximate == "tanh")


@OPERATORS.register("HardSwish")
def hard_swish(x: tf.Tensor) -> tf.Tensor:
    return x * (tf.nn.relu6(x + 3) * (1 / 6))


# Some of the kernels take the greater of x and alpha x.
@OPERATORS.register("LeakyRelu", when=lambda x, alpha: alpha <= 1)
def leaky_relu(x: tf.Tensor, *, alpha: float) -> tf.Tensor:
    return tf.nn.leaky_relu(x, alpha)


@OPERATORS.register("Elu", when=lambda x, alpha: alpha == 1)
def elu(x: tf.Tensor, *, alpha: float) -> tf.Tensor:
    return tf.nn.elu(x)
