"""Operators that move entries."""

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints
from samegraph.graph.shapes import Shape

from .net import Blob
from .table import OPERATORS


def cropped(x: Blob, shape: Shape, starts: Ints = (0,)) -> Blob:
    if shape == x.shape:
        return x
    model = x.net.placeholder(shape)  # only its shape is read, so it takes no memory
    return x.layer("Crop", model, shape=shape, crop_param={"axis": 0, "offset": starts})


@OPERATORS.register("Slice", when=lambda _, *, steps, **__: set(steps) == {1})
def part(x: Blob, *, starts: Ints, ends: Ints, steps: Ints, types: list[TensorType]) -> Blob:
    return cropped(x, types[-1].shape, starts)


@OPERATORS.register("Concat")
def concat(first: Blob, *rest: Blob, axis: int, types: list[TensorType]) -> Blob:
    return first.layer("Concat", *rest, shape=types[-1].shape, concat_param={"axis": axis})


@OPERATORS.register("Expand")
def expand(x: Blob, *, shape: Shape) -> Blob:
    if len(x.shape) < len(shape):
        x = x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape)
    for axis, size in reversed(list(enumerate(shape))):
        if x.shape[axis] != size:
            tiled = (*x.shape[:axis], *shape[axis:])
            x = x.layer("Tile", shape=tiled, tile_param={"axis": axis, "tiles": size})
    return x
