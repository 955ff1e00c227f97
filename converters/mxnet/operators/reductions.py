"""Reductions and scans."""

from collections.abc import Callable

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from ..storage import reshaped
from ..table import OPERATORS

_EXACT_IN_FLOAT32 = 2**24

OPERATORS.register("ReduceSum")(lambda x, axes, keepdims: sym.sum(x, tuple(axes), keepdims))
OPERATORS.register("ReduceMean")(lambda x, axes, keepdims: sym.mean(x, tuple(axes), keepdims))
OPERATORS.register("CumSum")(sym.cumsum)


def _extreme(kernel: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def reduce(
        x: Symbol, *, axes: Ints, keepdims: bool, types: list[TensorType], shares_ties: bool = False
    ) -> Symbol:
        if not (shares_ties and types[0].is_float):
            return kernel(x, tuple(axes), keepdims)
        y = kernel(x, tuple(axes), keepdims=True)
        ties = sym.sum(sym.broadcast_equal(x, y), tuple(axes), keepdims=True)
        kept = [1 if axis in axes else size for axis, size in enumerate(types[0].shape)]
        return reshaped(_with_divided_gradient(y, ties), kept, types[1].shape)

    return reduce


def _with_divided_gradient(y: Symbol, ties: Symbol) -> Symbol:
    """Divide the gradient among tied extremes, where MXNet would give each all of it."""
    share = y / sym.stop_gradient(ties)
    zero = share - sym.stop_gradient(share)  # or NaN, where the extreme is infinite
    return sym.where(zero == 0, sym.stop_gradient(y) + zero, y)


OPERATORS.register("ReduceMax")(_extreme(sym.max))
OPERATORS.register("ReduceMin")(_extreme(sym.min))


@OPERATORS.register("ArgMax", when=lambda x, axis: x.shape[axis] <= _EXACT_IN_FLOAT32)
def arg_max(x: Symbol, *, axis: int) -> Symbol:
    # The kernel gives positions in the type of its input.
    return sym.stop_gradient(sym.cast(sym.argmax(x, axis, keepdims=True), "int64"))
