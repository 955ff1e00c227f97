"""Arithmetic, logic, activations and matrix products."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.shapes import TRIGONOMETRIC
from samegraph.onnx_io.numbers import as_written
from samegraph.onnx_io.stored import plain_dtype

from .table import reads

_LARGEST = float(np.finfo(np.float32).max)
_UNARY = (
    *("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "HardSwish", "IsNaN", "Log", "Neg", "Not"),
    *("Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh", *TRIGONOMETRIC),
)


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(op)


def _chained(op: str) -> Callable[..., Tensor]:
    return lambda *operands: reduce(lambda a, b: a.apply(op, b), operands)


for _op in _UNARY:
    reads(_op)(_unary(_op))
for _op in ("Add", "And", "Div", "Equal", "Less", "LessOrEqual", "Max", "Min", "Mul", "Or", "Sub"):
    reads(_op)(_chained(_op))
reads("Sum")(_chained("Add"))
reads("Identity")(lambda x: [x])  # in a list, since it may be a sequence
reads("Round")(lambda x: x.apply("Round", offset=0.0) if x.type.is_float else x)
reads("Greater")(lambda a, b: b.apply("Less", a))
reads("GreaterOrEqual")(lambda a, b: b.apply("LessOrEqual", a))
reads("Xor")(lambda a, b: a.apply("Equal", b).apply("Not"))
reads("Where")(lambda condition, a, b: condition.where(a, b))
reads("Mean")(lambda *operands: reduce(operator.add, operands) / len(operands))
reads("Reciprocal")(lambda x: x.builder.add("Div", 1, x))
reads("Relu")(lambda x: x.apply("Relu") if x.type.is_float else x.apply("Max", 0))
reads("Softsign")(lambda x: x / (x.apply("Abs") + 1))
reads("Mish")(lambda x: x * x.apply("Softplus").apply("Tanh"))
reads("Swish")(lambda x, *, alpha=1.0: x * (x * alpha).apply("Sigmoid"))
reads("Elu")(lambda x, *, alpha=1.0: x.apply("Elu", alpha=alpha))
reads("Celu")(lambda x, *, alpha=1.0: (x * (1 / alpha)).apply("Elu", alpha=1.0) * alpha)
reads("LeakyRelu")(lambda x, *, alpha=0.01: x.apply("LeakyRelu", alpha=alpha))
reads("PRelu")(lambda x, slope: x.builder.add("Less", 0, x).where(x, x * slope))
reads("ThresholdedRelu")(lambda x, *, alpha=1.0: x.builder.add("Less", alpha, x).where(x, 0))


reads("SwiGLU")(lambda a, b, *, alpha=1.0: a * (a * alpha).apply("Sigmoid") * b)
# This form keeps its digits near zero, where exp(x) - 1 would cancel.
reads("Expm1")(lambda x: (x * 0.5).apply("Tanh") * (x.apply("Exp") + 1))


@reads("Log1p")
def log_one_plus(x: Tensor) -> Tensor:
    is_small = x.apply("Abs").apply("Less", 0.5)
    small = is_small.where(x, 0)
    return is_small.where((small / (small + 2)).apply("Atanh") * 2, (x + 1).apply("Log"))


@reads("Sign")
def sign(x: Tensor) -> Tensor:
    if x.type.is_float:
        return x.apply("Sign")
    return (x if x.dtype.startswith("uint") else x.apply("Max", -1)).apply("Min", 1)


@reads("Shrink")
def shrink(x: Tensor, *, bias: float = 0, lambd: float = 0.5) -> Tensor:
    if not x.type.is_float:
        raise Unsupported("only floats are supported")
    return x.apply("Less", -lambd).where(x + bias, x.apply("LessOrEqual", lambd).where(0, x - bias))


@reads("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return x.apply("Elu", alpha=alpha) * gamma


@reads("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.apply("HardSigmoid", alpha=alpha, beta=beta)


@reads("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise BadModel(f"there is no approximation {approximate!r}")
    return x.apply("Gelu", approximate=approximate)


@reads("GeGLU")
def gated_gelu(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(a, approximate=approximate) * b


@reads("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.type.is_float and not base.type.is_float:
        return base.cast(exponent.dtype).apply("Pow", exponent).cast(base.dtype)
    if base.type.is_float or (base.is_constant and exponent.is_constant):
        return base.apply("Pow", exponent.cast(base.dtype))
    # Not every framework has powers of integers. A negative exponent gives a fraction, and so 0.
    powers = base.cast("float64").apply("Pow", exponent.cast("float64"))
    is_fraction = powers.apply("Abs").apply("Less", 1)
    return is_fraction.where(0, powers.apply("Round", offset=0.0)).cast(base.dtype)


@reads("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    # `rest` has the sign of `a`, as `fmod` asks. Without `fmod`, the result has the sign of `b`.
    if a.type.is_float:
        dividend, divisor = a.apply("Abs"), b.apply("Abs")
        # Not every kernel takes an infinite divisor.
        rest = dividend.apply("Less", divisor).where(dividend, dividend.apply("Mod", divisor))
        rest *= a.apply("Sign")
    else:
        rest = a - a / b * b
    if fmod:
        return rest
    has_sign_of_b = rest.apply("Less", 0).apply("Equal", b.apply("Less", 0))
    return has_sign_of_b.apply("Or", rest.apply("Equal", 0)).where(rest, rest + b)


@reads("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    # Nothing equals NaN, so comparing with it switches that test off.
    low = x.apply("Equal", -math.inf if detect_negative else math.nan)
    return low.apply("Or", x.apply("Equal", math.inf if detect_positive else math.nan))


@reads("Clip")
def clip(
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float = -_LARGEST,
    max: float = _LARGEST,
) -> Tensor:
    # The canonical Clip takes finite, constant limits. Use Max and Min for the other cases.
    has_constant_bounds = all(bound is None or bound.is_constant for bound in (low, high))
    if x.type.is_float and not x.is_constant and has_constant_bounds:
        least = min if low is None else low.static().item()
        most = max if high is None else high.static().item()
        if -math.inf < least <= most < math.inf:
            return x.apply("Clip", low=least, high=most)
    if low is not None or min != -_LARGEST:
        x = x.apply("Max", min if low is None else low.reshape())
    if high is not None or max != _LARGEST:
        x = x.apply("Min", max if high is None else high.reshape())
    return x


@reads("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if (dtype := plain_dtype(to)) is None:
        raise Unsupported(f"the element type {to} is not supported")
    return x.cast(dtype.name)


@reads("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(like.dtype)


@reads("Dropout")
def dropout(
    x: Tensor,
    given_ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Tensor:
    ratio = ratio if given_ratio is None else as_written(given_ratio.static().item())
    if not 0 <= ratio < 1:
        raise Unsupported(f"a ratio of {ratio:g} is not supported")
    if ratio and training_mode is not None and training_mode.static().item():
        raise Unsupported("it is switched on in the file, so the outputs are random")
    return x.apply("Dropout", ratio=ratio) if ratio else x


@reads("MatMul")
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    left = a.reshape(1, -1) if a.rank == 1 else a
    right = b.reshape(-1, 1) if b.rank == 1 else b
    y = left.apply("MatMul", right)
    if not (a.size and b.size):
        y = a.builder.full(y.shape, 0, y.dtype)
    rows = y.shape[-2:-1] if a.rank > 1 else ()
    columns = y.shape[-1:] if b.rank > 1 else ()
    return y.reshape(*y.shape[:-2], *rows, *columns)


@reads("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.transpose(*reversed(range(a.rank))) if transA else a
    if a.rank != 2:  # from opset 29
        if transA or not a.size:
            raise Unsupported("a transposed or empty input must have two axes")
        rows = a.reshape(-1, a.shape[-1])
        is_bias = c is None or c.rank == 1
        y = gemm(rows, b, c if is_bias else None, alpha=alpha, beta=beta, transB=transB)
        y = y.reshape(*a.shape[:-1], -1)
        return y if c is None or is_bias else y + c * beta
    if c is not None and alpha == beta == 1 and c.shape == (b.shape[1 - transB],):
        return a.apply("Gemm", b, c, transpose_b=bool(transB))
    y = a.apply("Gemm", b, transpose_b=bool(transB)) * alpha
    return y if c is None or beta == 0 else y + c * beta
