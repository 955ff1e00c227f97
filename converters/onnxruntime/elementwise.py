"""Arithmetic, logic and activations."""

import numpy as np

from samegraph.graph.sketch import Tensor

from .table import INFERENCE, TRAINING, Call, in_both, unchanged
from .writer import element_type

_IN_BOTH = (
    *("Abs", "Add", "And", "Ceil", "Cos", "Div", "Equal", "Erf", "Exp", "Floor", "IsNaN"),
    *("LeakyRelu", "Less", "LessOrEqual", "Log", "Mul", "Neg", "Not", "Or", "Pow", "Relu"),
    *("Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where"),
)
for _op in _IN_BOTH:
    in_both(_op)(unchanged(_op))
for _op in ("Elu", "Gelu", "HardSigmoid", "HardSwish", "Max", "Min", "Softplus"):
    INFERENCE.register(_op)(unchanged(_op))


@INFERENCE.register("Clip")
def clip(x: str, *, low: float, high: float) -> Call:
    return Call("Clip", (x, np.array(low, np.float32), np.array(high, np.float32)))


@in_both("Cast")
def cast(x: str, *, dtype: str) -> Call:
    return Call("Cast", (x,), {"to": element_type(dtype)})


@INFERENCE.rewrite("Where", when=lambda condition, a, b: a.dtype == "bool")
@TRAINING.rewrite("Where", when=lambda condition, a, b: a.dtype == "bool")
def choose_flags(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return condition.apply("And", a).apply("Or", condition.apply("Not").apply("And", b))
