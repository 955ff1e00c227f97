"""Arithmetic, logic and activations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import TRIGONOMETRIC, broadcast

from .table import INFERENCE, MICROSOFT, TRAINING, Call, in_both, settled, unchanged
from .writer import element_type

_IN_BOTH = (
    *("Abs", "Add", "And", "Ceil", "Cos", "Div", "Equal", "Erf", "Exp", "Floor", "IsNaN", "Less"),
    *("LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Relu", "Sigmoid", "Sign"),
    *("Sin", "Sqrt", "Sub", "Tanh", "Where"),
)
for _op in _IN_BOTH:
    in_both(_op)(unchanged(_op))
for _op in ("Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Pow", "Softplus"):
    INFERENCE.register(_op)(unchanged(_op))
for _op in ("BitwiseAnd", *TRIGONOMETRIC):
    INFERENCE.register(_op)(unchanged(_op))
INFERENCE.register("Mod")(lambda a, b: Call("Mod", (a, b), {"fmod": 1}))
INFERENCE.register("Round", when=lambda x, offset: not offset)(lambda x, **_: Call("Round", (x,)))
for _op in ("Pow", "Where"):
    TRAINING.register(f"Settled{_op}")(unchanged(_op))
# The gradient kernel tells the two sides apart by the sign of the output.
TRAINING.register("LeakyRelu", when=lambda x, alpha: alpha >= 0)(unchanged("LeakyRelu"))


def _on_vectors(op: str) -> Callable[..., Tensor]:
    def rule(*scalars: Tensor, **attributes: Any) -> Tensor:
        first, *rest = (scalar.reshape(1) for scalar in scalars)
        return first.apply(op, *rest, **attributes).reshape()

    return rule


# These refuse scalars, or give them a gradient with one axis.
for _op in ("Cos", "Erf", "Gelu", "Pow", "Sqrt", "Where"):
    TRAINING.rewrite(_op, when=lambda *kinds, **_: not any(kind.shape for kind in kinds))(
        _on_vectors(_op)
    )


@TRAINING.register("Gelu")
def gelu(x: str, *, approximate: str) -> Call:
    return Call("FastGelu" if approximate == "tanh" else "Gelu", (x,), domain=MICROSOFT)


@in_both("Clip")
def clip(x: str, *, low: float, high: float, types: list[TensorType]) -> Call:
    return Call("Clip", (x, *(np.array(bound, types[0].dtype) for bound in (low, high))))


@in_both("Cast")
def cast(x: str, *, dtype: str) -> Call:
    return Call("Cast", (x,), {"to": element_type(dtype)})


def _chooses_flags(condition: TensorType, a: TensorType, b: TensorType) -> bool:
    return a.dtype == "bool"


@INFERENCE.rewrite("Where", when=_chooses_flags)
@TRAINING.rewrite("Where", when=_chooses_flags)
def choose_flags(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return condition.apply("And", a).apply("Or", condition.apply("Not").apply("And", b))


@TRAINING.rewrite("Where", when=lambda condition, a, b: a.is_float)
def choose(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The gradient of Where is not summed over the axes that it broadcasts."""
    shape = broadcast(condition.shape, a.shape, b.shape)
    return settled(condition.where(*(x if x.is_constant else x.expand(*shape) for x in (a, b))))


@TRAINING.rewrite("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Pow has a gradient only for a base of the result's shape, and at 0 ** 0 that is NaN."""
    if exponent.is_constant and exponent.static().all():
        return settled(base.expand(*broadcast(base.shape, exponent.shape)).apply("Pow", exponent))
    is_zero = base.apply("Equal", 0)
    magnitude = (is_zero.where(1, base.apply("Abs")).apply("Log") * exponent).apply("Exp")
    signed = magnitude * base.apply("Less", 0).where(_power_of_minus_one(exponent), 1)
    return is_zero.where(_power_of_zero(base, exponent), signed)


def _power_of_minus_one(exponent: Tensor) -> Tensor:
    is_integer, is_even = (x.apply("Floor").apply("Equal", x) for x in (exponent, exponent * 0.5))
    return is_integer.where(is_even.cast("float32") * 2 - 1, math.nan)


def _power_of_zero(zero: Tensor, exponent: Tensor) -> Tensor:
    flat = exponent.apply("Less", 0).where(math.inf, exponent.apply("Equal", 0).cast("float32"))
    return exponent.apply("Equal", 1).where(zero, flat)
