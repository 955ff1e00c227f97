"""Operators that move entries."""

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves
from samegraph.graph.shapes import Shape

from .calls import Tensor
from .table import OPERATORS


@OPERATORS.register("Expand")
def expand(x: Tensor, *, shape: Shape) -> Tensor:
    x = x.whole()
    return x.apply("plus", x.made("constant", 0.0, shape), shape=shape)


@OPERATORS.register("Transpose")
def transpose(x: Tensor, *, perm: Ints, types: list[TensorType]) -> Tensor:
    x = x.whole() if perm[0] else x
    return x.apply("transpose", list(map(x.axis, x.static_axes(perm))), shape=types[-1].shape)


@OPERATORS.register("Concat")
def concat(*parts: Tensor, axis: int, types: list[TensorType]) -> Tensor:
    is_batched = axis > 0 and any(part.is_batched for part in parts)
    first, *rest = (part.batched() if is_batched else part.whole() for part in parts)
    return first.apply("splice", *rest, axis=first.axis(axis), shape=types[-1].shape)


@OPERATORS.register("Slice")
def part(x: Tensor, *, starts: Ints, ends: Ints, steps: Ints, types: list[TensorType]) -> Tensor:
    shape = types[-1].shape
    for axis in (axis for axis, size in enumerate(shape) if size != x.shape[axis]):
        x = x.along(axis)
        sliced = (*shape[: axis + 1], *x.shape[axis + 1 :])
        x = x.apply("slice", x.axis(axis), starts[axis], ends[axis], steps[axis], shape=sliced)
    return x


@OPERATORS.register("Pad", when=lambda _, *, mode, **__: mode == "constant")
def pad(x: Tensor, *, pads: Ints, mode: str, value: float, types: list[TensorType]) -> Tensor:
    widths = list(zip(*halves(pads), strict=True))
    x = x.whole() if any(widths[0]) else x
    return x.apply("pad", x.static_axes(widths), constant_value=value, shape=types[-1].shape)
