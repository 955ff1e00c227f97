"""Operators that pick or mark entries by their values or positions."""

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.padding import Ints
from samegraph.onnx_io.stored import plain_dtype

from .bitwise import in_reverse_order
from .indexing import gather_elements
from .table import reads

_DATA_DEPENDENT = "the shape of its output depends on the data"


@reads("TopK")
def top_k(
    x: Tensor,
    given: Tensor | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> list[Tensor]:
    if not sorted:
        raise Unsupported("the order of its unsorted outputs is each engine's own")
    rows = (x if largest else in_reverse_order(x)).move_axis(axis, -1)
    indices = rows.apply("TopK", k=given.static().item() if given else k).move_axis(-1, axis)
    return [gather_elements(x, indices, axis=axis), indices]


@reads("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,) = depth.ints()
    indices = indices.cast("int64")
    positions = indices.apply("Less", 0).where(indices + count, indices)
    is_on = positions.unsqueeze(-1).apply("Equal", indices.builder.arange(count))
    return is_on.move_axis(-1, axis).where(values.select(0, 1), values.select(0, 0))


@reads("Hardmax")
def hard_max(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    if opset < 13:  # it covered this axis and all later ones
        rows = x.reshape(*x.shape[: x.axis(1 if axis is None else axis)], -1)
        return hard_max(rows, opset=13).reshape(*x.shape)
    axis = x.axis(-1 if axis is None else axis)
    positions = x.builder.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - axis - 1))
    return x.apply("ArgMax", axis=axis).apply("Equal", positions).cast(x.dtype)


@reads("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    wanted = plain_dtype(dtype) if dtype else np.dtype(x.dtype)
    if wanted is None:
        raise Unsupported(f"the element type {dtype} is not supported")
    rows, columns = map(x.builder.arange, x.shape)
    return (rows.unsqueeze(1) + k).apply("Equal", columns).cast(wanted.name)


@reads("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    """Reverse the first steps of each sample, as many as its length, and keep the others."""
    steps, batch = x.shape[time_axis], x.shape[batch_axis]
    step = x.builder.arange(steps).unsqueeze(batch_axis)
    lengths = lengths.cast("int64").apply("Min", steps).unsqueeze(time_axis)
    source = step.apply("Less", lengths).where(lengths - 1 - step, step)
    sample = x.builder.arange(batch).unsqueeze(time_axis)
    rows = sample * steps + source if time_axis else source * batch + sample
    return x.reshape(steps * batch, *x.shape[2:]).take(rows, 0)


@reads("CenterCropPad")
def centre_crop_pad(x: Tensor, shape: Tensor, *, axes: Ints = ()) -> Tensor:
    starts, ends = [0] * x.rank, [0] * x.rank
    for axis, size in zip(map(x.axis, axes or range(x.rank)), shape.ints(), strict=True):
        added = size - x.shape[axis]
        starts[axis] = int(added / 2)
        ends[axis] = added - starts[axis]
    return x.pad(starts, ends)


def _mask_values(mask: Tensor) -> np.ndarray:
    try:
        return mask.static()
    except Unsupported:
        raise Unsupported(_DATA_DEPENDENT) from None


@reads("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.builder.constant(np.argwhere(_mask_values(x)).T, "int64")


@reads("Compress")
def compress(x: Tensor, mask: Tensor, *, axis: int | None = None) -> Tensor:
    kept = np.flatnonzero(_mask_values(mask))
    return x.reshape(-1).take(kept, 0) if axis is None else x.take(kept, x.axis(axis))
