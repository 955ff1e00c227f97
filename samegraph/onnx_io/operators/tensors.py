"""Constants, and changes of shape."""

import math
from typing import Any

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import GraphBuilder, Tensor, concat
from samegraph.graph.model import Array
from samegraph.graph.padding import Ints
from samegraph.graph.shapes import broadcast, check_size, format_shape

from .table import listed, reads

_LONGEST_RANGE = 2**24


@reads("Constant")
def constant(*, builder: GraphBuilder, **given: Any) -> Tensor:
    ((kind, value),) = given.items()
    if kind == "value":
        return builder.constant(value)
    if not kind.startswith(("value_float", "value_int")):
        raise Unsupported(f"{kind} is not supported")
    return builder.constant(value, "float32" if "float" in kind else "int64")


@reads("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    filling = np.zeros((), np.float32) if value is None else value.reshape(())
    check_size("its result", shape.ints())
    return shape.builder.full(shape.ints(), filling, filling.dtype.name)


@reads("Range")
def number_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = (each.static().item() for each in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    if count > _LONGEST_RANGE:
        raise BadModel(f"it counts {count:,} numbers, and the limit is {_LONGEST_RANGE:,}")
    start.builder.spend(count)
    return start.builder.constant(first + step * np.arange(count), start.dtype)


@reads("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return x.builder.constant(x.shape[start:end], "int64")


@reads("Size")
def size_of(x: Tensor) -> Tensor:
    return x.builder.constant(x.size, "int64")


@reads("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = shape.ints()
    sizes = [size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(wanted)]
    check_size("its result", [max(size, 1) for size in sizes])
    try:
        return x.reshape(*sizes)
    except BadModel:
        old, new = format_shape(x.shape), format_shape(wanted)
        raise BadModel(f"it cannot reshape {old} to {new}") from None


@reads("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@reads("Squeeze")
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    chosen = listed(given, axes)
    if not chosen:
        return x.reshape(*(size for size in x.shape if size != 1))
    dropped = {x.axis(axis) for axis in chosen}
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@reads("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    chosen = listed(given, axes) or []
    sizes = list(x.shape)
    for axis in sorted(x.axis(axis, x.rank + len(chosen)) for axis in chosen):
        sizes.insert(axis, 1)
    return x.reshape(*sizes)


@reads("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else map(x.axis, perm)))


@reads("Concat")
def join(*parts: Tensor, axis: int) -> Tensor:
    return concat(parts, max(parts, key=lambda part: part.rank).axis(axis))


@reads("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    try:
        return x.expand(*broadcast(x.shape, tuple(shape.ints())))
    except BadModel:
        raise
    except ValueError:
        old, new = format_shape(x.shape), format_shape(shape.ints())
        raise BadModel(f"it cannot expand {old} to {new}") from None


@reads("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    for axis, times in enumerate(repeats.ints()):
        if times != 1:
            before, after = x.shape[:axis], x.shape[axis:]
            rows = x.reshape(math.prod(before), 1, math.prod(after))
            copies = rows.expand(rows.shape[0], times, rows.shape[2])
            x = copies.reshape(*before, times * after[0], *after[1:])
    return x


@reads("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    side = blocksize
    if mode == "DCR":
        blocks = x.reshape(batch, side, side, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, -1, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, -1, height * side, width * side)


@reads("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    side = blocksize
    blocks = x.reshape(batch, channels, height // side, side, width // side, side)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(*order).reshape(batch, -1, height // side, width // side)
