"""OpenVINO compares, divides and reduces integers as float32, which rounds those beyond 2**24.

These rewrites rest on what it does exactly: sums, products, `Max`, `Min` and `CumSum`.
"""

from collections.abc import Callable

from samegraph.graph.builder import Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .table import OPERATORS


def _on_integers(first: TensorType, *_: TensorType, **__: object) -> bool:
    return first.dtype in ("int32", "int64")


@OPERATORS.rewrite("Equal", when=_on_integers)
def equal(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).cast("float32").apply("Equal", 0)


@OPERATORS.rewrite("LessOrEqual", when=_on_integers)
def less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return equal(a.apply("Max", b), b)


@OPERATORS.rewrite("Less", when=_on_integers)
def less(a: Tensor, b: Tensor) -> Tensor:
    return less_or_equal(b, a).apply("Not")


@OPERATORS.rewrite("Div", when=_on_integers)
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Divide in float32, divide the remainder again, and correct the result, then within one."""
    dividend, divisor = a.apply("Abs"), b.apply("Abs")

    def roughly(x: Tensor) -> Tensor:
        return (x.cast("float32") / divisor.cast("float32")).cast(a.dtype)

    quotient = roughly(dividend)
    quotient += roughly(dividend - quotient * divisor)
    rest = dividend - quotient * divisor
    quotient += less_or_equal(divisor, rest).cast(a.dtype) - rest.apply("Less", 0).cast(a.dtype)
    return quotient * _sign(a) * _sign(b)


def _sign(x: Tensor) -> Tensor:
    return x.apply("Max", -1).apply("Min", 1)


def _total(x: Tensor, axis: int) -> Tensor:
    return x.apply("CumSum", axis=axis).part(axis, x.shape[axis] - 1, x.shape[axis])


def _extreme(op: str) -> Callable[[Tensor, int], Tensor]:
    def along(x: Tensor, axis: int) -> Tensor:
        while (size := x.shape[axis]) > 1:  # the halves of an odd size share the middle
            x = x.part(axis, 0, (size + 1) // 2).apply(op, x.part(axis, size // 2, size))
        return x

    return along


def _reduction(along: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
        for axis in axes:
            x = along(x, axis)
        return x.reshape(*(n for axis, n in enumerate(x.shape) if keepdims or axis not in axes))

    return rule


OPERATORS.rewrite("ReduceSum", when=_on_integers)(_reduction(_total))
for _op in ("Max", "Min"):
    OPERATORS.rewrite(f"Reduce{_op}", when=_on_integers)(_reduction(_extreme(_op)))
