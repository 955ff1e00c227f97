"""Arithmetic, logic and activations."""

import tensorflow as tf

from samegraph.graph.shapes import TRIGONOMETRIC

from ..table import OPERATORS

_PLAIN = {
    "Abs": tf.abs,
    "And": tf.logical_and,
    "BitwiseAnd": tf.bitwise.bitwise_and,
    "Cast": tf.cast,
    "Ceil": tf.math.ceil,
    "Cos": tf.cos,
    "Equal": tf.equal,
    "Erf": tf.math.erf,
    "Exp": tf.exp,
    "Floor": tf.floor,
    "IsNaN": tf.math.is_nan,
    "Less": tf.less,
    "LessOrEqual": tf.less_equal,
    "Log": tf.math.log,
    "Max": tf.maximum,
    "Min": tf.minimum,
    "Mod": tf.math.floormod,
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Or": tf.logical_or,
    "Pow": tf.pow,
    "Relu": tf.nn.relu,
    "Sigmoid": tf.sigmoid,
    "Sign": tf.sign,
    "Sin": tf.sin,
    "Softplus": tf.nn.softplus,
    "Sqrt": tf.sqrt,
    "Sub": tf.subtract,
    "Tanh": tf.tanh,
    "Where": tf.where,
}
for _op, _function in _PLAIN.items():
    OPERATORS.register(_op)(_function)
for _op in TRIGONOMETRIC:
    OPERATORS.register(_op)(getattr(tf.math, _op.lower()))
OPERATORS.register("Round", when=lambda x, offset: not offset)(lambda x, offset: tf.math.rint(x))


@OPERATORS.register("Div")
def divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.realdiv(a, b) if a.dtype.is_floating else tf.truncatediv(a, b)


@OPERATORS.register("Clip")
def clip(x: tf.Tensor, *, low: float, high: float) -> tf.Tensor:
    return tf.nn.relu6(x) if (low, high) == (0, 6) else tf.minimum(tf.maximum(x, low), high)


# It rounds its constants to float32.
@OPERATORS.register("Gelu", when=lambda x, approximate: x.dtype != "float64")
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
