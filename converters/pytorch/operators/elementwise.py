"""Arithmetic, logic and activations."""

import torch
from torch import Tensor
from torch.nn import functional

from samegraph.graph.model import TensorType
from samegraph.graph.shapes import TRIGONOMETRIC

from ..table import OPERATORS

_SAME_NAME = (
    *("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Less", "Log", "Mul", "Neg"),
    *("Pow", "Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where", *TRIGONOMETRIC),
)
_OTHER_NAME = {
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "Elu": functional.elu,
    "Equal": torch.eq,
    "Gelu": functional.gelu,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mod": torch.fmod,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
}
for _op, _function in ({op: getattr(torch, op.lower()) for op in _SAME_NAME} | _OTHER_NAME).items():
    OPERATORS.register(_op)(_function)
OPERATORS.register("HardSwish")(functional.hardswish)


@OPERATORS.register("Div")
def divide(a: Tensor, b: Tensor, *, types: list[TensorType]) -> Tensor:
    return a / b if types[0].is_float else torch.div(a, b, rounding_mode="trunc")


@OPERATORS.register("Softplus")
def softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, 1, 40)  # the usual threshold of 20 shows in float64


@OPERATORS.register("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.leaky_relu(x, alpha)


@OPERATORS.register(
    "HardSigmoid", when=lambda x, alpha, beta: (round(1 / (alpha or 1), 5), beta) == (6, 0.5)
)
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return functional.hardsigmoid(x)


@OPERATORS.register("Clip")
def clip(x: Tensor, *, low: float, high: float) -> Tensor:
    return x.clamp(low, high)


@OPERATORS.register("Round")
def round_to_even(x: Tensor, *, offset: float) -> Tensor:
    return torch.round(x + offset if offset else x)


@OPERATORS.register("Cast")
def cast(x: Tensor, *, dtype: str) -> Tensor:
    return x.to(getattr(torch, dtype))
