"""The operators that are folded in NumPy when all their operands are constant."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samegraph.graph.model import Array
from samegraph.graph.padding import Ints, halves


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round to zero


def _slice(x: Array, *, starts: Ints, ends: Ints, steps: Ints) -> Array:
    return x[tuple(map(slice, starts, ends, steps))]


def _pad(x: Array, *, pads: Ints, mode: Any, value: float) -> Any:
    filling: dict[str, Any] = {"constant_values": value} if mode == "constant" else {}
    return np.pad(x, list(zip(*halves(pads), strict=True)), mode, **filling)


def _top_k(x: Array, *, k: int) -> Array:
    descending = -x if x.dtype.kind == "f" else ~x
    return np.argsort(descending, kind="stable")[..., :k]


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, axes, keepdims: function(x, axes, keepdims=keepdims)


FOLDED: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "Cast": lambda x, *, dtype: x.astype(dtype),
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Cos": np.cos,
    "CumSum": np.cumsum,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expand": lambda x, *, shape: np.broadcast_to(x, shape),
    "Floor": np.floor,
    "Gather": np.take,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.fmod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": _pad,
    "Pow": np.power,
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": lambda x, *, shape: x.reshape(shape),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "TopK": _top_k,
    "Transpose": lambda x, *, perm: x.transpose(perm),
    "Where": np.where,
}
