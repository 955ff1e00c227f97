"""Changes of shape, indexing and reductions."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
from keras import ops

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from .broadcasting import MAX_AXES
from .table import ON_TENSORFLOW, OPERATORS

OPERATORS.register("CumSum")(ops.cumsum)
OPERATORS.register("Gather")(ops.take)


@OPERATORS.register("Reshape")
def reshape(x: Any, *, shape: Ints) -> Any:
    return ops.reshape(x, tuple(shape))


@OPERATORS.register("Transpose")
def transpose(x: Any, *, perm: Ints) -> Any:
    return ops.transpose(x, tuple(perm))


@OPERATORS.register("Concat")
def concatenate(*parts: Any, axis: int) -> Any:
    return ops.concatenate(list(parts), axis)


@OPERATORS.register("Slice", when=lambda x, **_: not ON_TENSORFLOW or len(x.shape) <= 8)
def subscript(x: Any, *, starts: Ints, ends: Ints, steps: Ints) -> Any:
    return x[tuple(map(slice, starts, ends, steps))]


def _at_full_width(x: Any) -> Any:
    """Enable JAX's 64 bits for an int64 search, which otherwise starts from an int32 and fails."""
    if keras.config.backend() != "jax" or x.dtype != "int64":
        return nullcontext()
    import jax

    return jax.enable_x64(True)


def _reduce(function: Any, x: Any, *, axes: Ints, keepdims: bool) -> Any:
    with _at_full_width(x):
        return function(x, axis=tuple(axes), keepdims=keepdims)


for _name in ("max", "mean", "min", "prod", "sum"):
    OPERATORS.register(f"Reduce{_name.title()}")(partial(_reduce, getattr(ops, _name)))


@OPERATORS.register("ArgMax", when=lambda x, axis: not ON_TENSORFLOW or len(x.shape) <= 7)
def arg_max(x: Any, *, axis: int) -> Any:
    with _at_full_width(x):
        return ops.cast(ops.argmax(x, axis, keepdims=True), "int64")


def _fills(x: TensorType, *, mode: str, **_: Any) -> bool:
    """Whether Keras can do this padding. Its backends agree only on the constant mode."""
    return mode == "constant" and x.is_float and len(x.shape) <= MAX_AXES


@OPERATORS.register("Pad", when=_fills)
def pad(x: Any, *, pads: Ints, mode: str, value: float) -> Any:
    widths = tuple(zip(*halves(pads), strict=True))
    if ON_TENSORFLOW and any(widths[0] + widths[-1]):
        # With a plain zero, Grappler would fuse even this padding into a convolution.
        value = ops.convert_to_tensor(value, x.dtype)
    return ops.pad(x, widths, mode, value)
