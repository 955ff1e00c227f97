"""Arithmetic, logic and activations."""

import operator
from collections.abc import Callable
from functools import partial

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import TRIGONOMETRIC

from ..storage import expanded, stored_dtype
from ..table import OPERATORS

Kernel = Callable[..., Symbol]

ARITHMETIC: dict[str, Kernel] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
}
# For operands of one shape, and for those that broadcast. Only the first kind fuses.
_BINARY = {
    "Add": (sym.elemwise_add, sym.broadcast_add),
    "Sub": (sym.elemwise_sub, sym.broadcast_sub),
    "Mul": (sym.elemwise_mul, sym.broadcast_mul),
    "Div": (sym.elemwise_div, sym.broadcast_div),
    "Pow": (sym.power, sym.broadcast_power),
    "Max": (sym.maximum, sym.broadcast_maximum),
    "Min": (sym.minimum, sym.broadcast_minimum),
}
_LOGIC = {
    "And": sym.broadcast_logical_and,
    "Or": sym.broadcast_logical_or,
    "Equal": sym.broadcast_equal,
    "Less": sym.broadcast_lesser,
    "LessOrEqual": sym.broadcast_lesser_equal,
}
# Unlike `sym.relu` and its kin, these run on oneDNN and fuse into a convolution.
_ACTIVATIONS = {"Relu": "relu", "Sigmoid": "sigmoid", "Softplus": "softrelu", "Tanh": "tanh"}


def _binary(alike: Kernel, broadcasting: Kernel) -> Kernel:
    def apply(a: Symbol, b: Symbol, *, types: list[TensorType]) -> Symbol:
        return alike(a, b) if types[0].shape == types[1].shape else broadcasting(a, b)

    return apply


def _logic(kernel: Kernel) -> Kernel:
    def apply(a: Symbol, b: Symbol, *, types: list[TensorType]) -> Symbol:
        return _converted(kernel(a, b), types[0].dtype, "bool")

    return apply


def _converted(x: Symbol, dtype: str, wanted: str) -> Symbol:
    if "bfloat16" in (dtype, wanted):
        return sym.amp_cast(x, stored_dtype(wanted))
    return x if stored_dtype(dtype) == stored_dtype(wanted) else sym.cast(x, stored_dtype(wanted))


for _op in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Sign", "Sin", "Sqrt"):
    OPERATORS.register(_op)(getattr(sym, _op.lower()))
for _op in TRIGONOMETRIC:
    OPERATORS.register(_op)(getattr(sym, _op.replace("A", "arc").lower()))
for _op, _kernels in _BINARY.items():
    OPERATORS.register(_op)(_binary(*_kernels))
for _op, _kernel in _LOGIC.items():
    OPERATORS.register(_op)(_logic(_kernel))
for _op, _name in _ACTIVATIONS.items():
    OPERATORS.register(_op)(partial(sym.Activation, act_type=_name))
OPERATORS.register("Neg")(sym.negative)
OPERATORS.register("Not")(sym.logical_not)
OPERATORS.register("IsNaN")(lambda x: sym.broadcast_not_equal(x, x))
OPERATORS.register("HardSigmoid")(sym.hard_sigmoid)


@OPERATORS.register("WithScalar")
def with_scalar(x: Symbol, *, op: str, number: float, is_first: bool) -> Symbol:
    if op == "Pow" and not is_first and number in (2, 3):
        return sym.square(x) if number == 2 else sym.square(x) * x
    if op == "Pow" and is_first:
        return sym.power(number, x)
    return ARITHMETIC[op](number, x) if is_first else ARITHMETIC[op](x, number)


@OPERATORS.rewrite("Abs", when=lambda x: not x.is_float)
def exact_magnitude(x: Tensor) -> Tensor:
    """The kernel goes through float32."""
    return x.apply("Max", -x)


@OPERATORS.register("Where")
def where(*operands: Symbol, types: list[TensorType]) -> Symbol:
    pairs = zip(operands, types, strict=False)
    return sym.where(*(expanded(x, kind.shape, types[-1].shape) for x, kind in pairs))


@OPERATORS.register("Cast")
def cast(x: Symbol, *, dtype: str, types: list[TensorType]) -> Symbol:
    if dtype == "bool":
        x = sym.broadcast_not_equal(x, sym.zeros_like(x))
    y = _converted(x, types[0].dtype, dtype)
    # MXNet would carry a gradient through integers.
    return sym.stop_gradient(y) if types[0].is_float and not types[1].is_float else y


@OPERATORS.register("Gelu", when=lambda x, approximate: approximate == "none")
def gelu(x: Symbol, *, approximate: str) -> Symbol:
    return sym.LeakyReLU(x, act_type="gelu")


# These two take their gradient from the output, which must have the input's sign.
@OPERATORS.register("LeakyRelu", when=lambda x, alpha: alpha > 0)
def leaky_relu(x: Symbol, *, alpha: float) -> Symbol:
    return sym.LeakyReLU(x, act_type="leaky", slope=alpha)


@OPERATORS.register("Elu", when=lambda x, alpha: alpha > 0)
def elu(x: Symbol, *, alpha: float) -> Symbol:
    return sym.LeakyReLU(x, act_type="elu", slope=alpha)


@OPERATORS.register("Clip", when=lambda x, low, high: low < high)
def clip(x: Symbol, *, low: float, high: float) -> Symbol:
    return sym.clip(x, low, high)
