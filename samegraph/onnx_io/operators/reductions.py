"""Reductions, scans and softmax."""

import math
from collections.abc import Callable

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.arithmetic import parallel_scan
from samegraph.graph.padding import Ints

from .bitwise import in_reverse_order
from .table import listed, reads

Reduction = Callable[[Tensor, list[int], bool], Tensor]
"""Takes the tensor, the axes and `keepdims`."""
_EMPTY_FLOAT_RESULTS = {
    "ReduceMin": math.inf,
    **dict.fromkeys(("ReduceMax", "ReduceLogSum", "ReduceLogSumExp"), -math.inf),
}


def _reads_reduction(op_type: str, reduction: Reduction) -> None:
    @reads(op_type)
    def read(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Ints | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = listed(given, axes) or ([] if noop_with_empty_axes else range(x.rank))
        reduced = sorted({x.axis(axis) for axis in chosen})
        if x.size:
            return reduction(x, reduced, bool(keepdims))
        shape = x.reduce("ReduceMean", reduced, bool(keepdims)).shape
        return x.builder.full(shape, _empty_result(op_type, x.dtype), x.dtype)


def _empty_result(op_type: str, dtype: str) -> float:
    """The result of a reduction over an empty axis."""
    if op_type == "ReduceMean" or (op_type in _EMPTY_FLOAT_RESULTS and "float" not in dtype):
        raise Unsupported("empty tensors are not supported")
    return _EMPTY_FLOAT_RESULTS.get(op_type, 1 if op_type == "ReduceProd" else 0)


def _sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return x.reduce("ReduceSum", axes, keepdims)


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if x.rank == 4 and axes == [2, 3]:
        means = x.apply("GlobalAveragePool")
        return means if keepdims else means.reshape(*x.shape[:2])
    return x.reduce("ReduceMean", axes, keepdims)


def _extreme(op: str) -> Reduction:
    def reduction(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        numbers = x.cast("int32" if x.dtype == "bool" else x.dtype)
        return numbers.reduce(op, axes, keepdims).cast(x.dtype)

    return reduction


def _log_sum_exp(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    # Subtract the maximum so that Exp cannot overflow. Clip it, since inf - inf would be NaN.
    peak = x.reduce("ReduceMax", axes).apply("Clip", low=-3e38, high=3e38)
    rest = _sum((x - peak).apply("Exp"), axes, keepdims).apply("Log")
    return rest + peak.reshape(*rest.shape)


def _length(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """Compute the L2 norm, with a gradient of zero at zero, where a plain Sqrt's is infinite."""
    squares = _sum(x * x, axes, keepdims)
    is_zero = squares.apply("Equal", 0)
    return is_zero.where(0, is_zero.where(1, squares).apply("Sqrt"))


_reads_reduction("ReduceSum", _sum)
_reads_reduction("ReduceMean", _mean)
_reads_reduction("ReduceMax", _extreme("ReduceMax"))
_reads_reduction("ReduceMin", _extreme("ReduceMin"))
_reads_reduction("ReduceProd", lambda x, *over: x.reduce("ReduceProd", *over))
_reads_reduction("ReduceL1", lambda x, *over: _sum(x.apply("Abs"), *over))
_reads_reduction("ReduceL2", _length)
_reads_reduction("ReduceSumSquare", lambda x, *over: _sum(x * x, *over))
_reads_reduction("ReduceLogSum", lambda x, *over: _sum(x, *over).apply("Log"))
_reads_reduction("ReduceLogSumExp", _log_sum_exp)
reads("GlobalAveragePool")(lambda x: _mean(x, list(range(2, x.rank)), keepdims=True))
reads("GlobalMaxPool")(lambda x: x.reduce("ReduceMax", range(2, x.rank)))


@reads("LpNormalization")
def unit_length(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = _length(x, [axis], True) if p == 2 else _sum(x.apply("Abs"), [axis], True)
    return x / length.apply("Equal", 0).where(1, length)


@reads("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = x.axis(axis)
    if select_last_index:
        y = x.builder.add("Sub", x.shape[axis] - 1, x.flip(axis).apply("ArgMax", axis=axis))
    else:
        y = x.apply("ArgMax", axis=axis)
    return y if keepdims else y.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


@reads("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    x = in_reverse_order(x)
    return arg_max(x, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _reads_scan(op_type: str, scan: Callable[[Tensor, int], Tensor], first: float) -> None:
    """Register a cumulative operator. `first` is what an exclusive one starts with."""

    @reads(op_type)
    def read(x: Tensor, given: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = x.axis(given.static().item())
        y = scan(x.flip(axis) if reverse else x, axis)
        if exclusive:
            later = (0,) * (x.rank - axis - 1)
            y = y.pad((1, *later), (0, *later), first).part(axis, 0, x.shape[axis])
        return y.flip(axis) if reverse else y


_reads_scan("CumSum", lambda x, axis: x.apply("CumSum", axis=axis), 0)
_reads_scan("CumProd", lambda x, axis: parallel_scan("Mul", x, axis), 1)


def _reads_softmax(op: str) -> None:
    @reads(op)
    def read(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return x.apply(op, axis=x.axis(-1 if axis is None else axis))
        # Before opset 13, softmax covers this axis and all later ones, so flatten them first.
        axis = x.axis(1 if axis is None else axis)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return rows.apply(op, axis=axis).reshape(*x.shape)


_reads_softmax("Softmax")
_reads_softmax("LogSoftmax")
