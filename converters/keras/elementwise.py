"""Arithmetic, logic and activations."""

import math
from typing import Any

from keras import ops

from samegraph.graph.model import TensorType
from samegraph.graph.shapes import TRIGONOMETRIC

from .table import OPERATORS

_SAME_NAME = "Abs Cast Ceil Cos Equal Erf Exp Floor IsNaN Less Log Relu Sigmoid Sign Sin Softplus"
_NAMES = {op: op.lower() for op in (*_SAME_NAME.split(), "Sqrt", "Tanh", "Where")} | {
    "And": "logical_and",
    "HardSwish": "hard_swish",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Pow": "power",
}
_NAMES |= {op: op.replace("A", "arc").lower() for op in TRIGONOMETRIC}
for _op, _name in _NAMES.items():
    OPERATORS.register(_op)(getattr(ops, _name))


@OPERATORS.register("Div")
def divide(a: Any, b: Any, *, types: list[TensorType]) -> Any:
    if types[-1].is_float:
        return ops.divide(a, b)
    return ops.floor_divide(ops.abs(a), ops.abs(b)) * ops.sign(a) * ops.sign(b)


@OPERATORS.register("Clip")
def clip(x: Any, *, low: float, high: float) -> Any:
    return ops.relu6(x) if (low, high) == (0, 6) else ops.clip(x, float(low), float(high))


@OPERATORS.register("Gelu")
def gelu(x: Any, *, approximate: str) -> Any:
    return ops.gelu(x, approximate=approximate == "tanh")


def _has_kerass_slope(x: TensorType, *, alpha: float, beta: float) -> bool:
    """Whether the slope is Keras's 1/6. The file rounds it to float32, which shows in float64."""
    return x.dtype != "float64" and math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5


@OPERATORS.register("HardSigmoid", when=_has_kerass_slope)
def hard_sigmoid(x: Any, **_: float) -> Any:
    return ops.hard_sigmoid(x)


# With a steeper slope, TensorFlow's kernel picks the wrong side.
@OPERATORS.register("LeakyRelu", when=lambda x, alpha: alpha <= 1)
def leaky_relu(x: Any, *, alpha: float) -> Any:
    return ops.leaky_relu(x, negative_slope=alpha)


OPERATORS.register("Elu")(ops.elu)
