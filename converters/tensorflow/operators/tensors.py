"""Changes of shape, indexing and reductions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from ..table import OPERATORS

OPERATORS.register("Reshape")(tf.reshape)
OPERATORS.register("Transpose")(tf.transpose)
OPERATORS.register("CumSum")(tf.cumsum)
OPERATORS.register("Expand")(tf.broadcast_to)


def _reduction(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda x, axes, keepdims: function(x, axes, keepdims)


for _kind in ("Sum", "Mean", "Max", "Min", "Prod"):
    OPERATORS.register(f"Reduce{_kind}")(_reduction(getattr(tf, f"reduce_{_kind.lower()}")))


@OPERATORS.register("ArgMax", when=lambda x, axis: len(x.shape) <= 7)
def arg_max(x: tf.Tensor, *, axis: int) -> tf.Tensor:
    return tf.expand_dims(tf.argmax(x, axis), axis)


@OPERATORS.register("Concat")
def concat(*parts: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.concat(list(parts), axis)


@OPERATORS.register("Slice", when=lambda x, **_: len(x.shape) <= 8)
def slice_of(x: tf.Tensor, *, starts: Ints, ends: Ints, steps: Ints) -> tf.Tensor:
    if set(steps) == {1}:  # its gradient is several times as fast
        return tf.slice(x, starts, [end - start for start, end in zip(starts, ends, strict=True)])
    return tf.strided_slice(x, starts, ends, steps)


@OPERATORS.register("Split")
def split(x: tf.Tensor, *, sizes: Ints, axis: int) -> list[tf.Tensor]:
    return list(tf.split(x, list(sizes), axis))


@OPERATORS.register("Gather")
def gather(x: tf.Tensor, indices: tf.Tensor, *, axis: int) -> tf.Tensor:
    # The gradient would be `IndexedSlices`. That of a Reshape, which Grappler removes, is dense.
    return tf.gather(tf.reshape(x, x.shape), indices % x.shape[axis], axis=axis)


@OPERATORS.register("Scatter", when=lambda *_, reduction: reduction != "mul")
def scatter(x: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor, *, reduction: str) -> tf.Tensor:
    name = "update" if reduction == "none" else reduction
    return getattr(tf, f"tensor_scatter_nd_{name}")(x, tf.expand_dims(indices, 1), updates)


@OPERATORS.register("TopK")
def top_k(x: tf.Tensor, *, k: int) -> tf.Tensor:
    return tf.cast(tf.math.top_k(x, k).indices, tf.int64)


@OPERATORS.register("RFFT")
def real_fft(x: tf.Tensor) -> tf.Tensor:
    spectrum = tf.signal.rfft(tf.squeeze(x, 2))
    return tf.stack([tf.math.real(spectrum), tf.math.imag(spectrum)], 2)


def _pads_natively(x: TensorType, *, pads: Ints, mode: str, **_: Any) -> bool:
    if mode == "constant":
        return len(x.shape) <= 6
    fits = all(max(widths) < size for size, *widths in zip(x.shape, *halves(pads), strict=True))
    return mode == "reflect" and fits and len(x.shape) <= 5


@OPERATORS.register("Pad", when=_pads_natively)
def pad(x: tf.Tensor, *, pads: Ints, mode: str, value: float) -> tf.Tensor:
    widths = list(zip(*halves(pads), strict=True))
    if mode == "constant" and (value or any(widths[0] + widths[-1])):
        # A plain Pad is fused into a convolution even if it widens the batch or the channels.
        filling = x.dtype.as_numpy_dtype(value)
        return tf.raw_ops.PadV2(input=x, paddings=widths, constant_values=filling)
    return tf.pad(x, widths, mode)
