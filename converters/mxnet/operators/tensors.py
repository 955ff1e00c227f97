"""Changes of shape, indexing and padding."""

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves

from ..storage import expanded, reshaped, stored_shape
from ..table import OPERATORS

OPERATORS.register("Reshape")(lambda x, shape: sym.reshape(x, stored_shape(shape)))
OPERATORS.register("Transpose")(lambda x, perm: sym.transpose(x, tuple(perm)))


@OPERATORS.register("Concat")
def concat(*parts: Symbol, axis: int, shape: Ints = ()) -> Symbol:
    """`with_plain_joins` gives it a `shape`, to keep it from oneDNN, which joins no three axes."""
    if not shape:
        return sym.concat(*parts, dim=axis)
    return sym.reshape(sym.concat(*(sym.reshape(x, (0, 0, -1)) for x in parts), dim=axis), shape)


@OPERATORS.register("Expand")
def expand(x: Symbol, *, shape: Ints, types: list[TensorType]) -> Symbol:
    return expanded(x, types[0].shape, shape)


@OPERATORS.register("Slice")
def slice_of(
    x: Symbol, *, starts: Ints, ends: Ints, steps: Ints, types: list[TensorType]
) -> Symbol:
    if len(steps) < 4 or max(steps) > 1:
        return sym.slice(x, tuple(starts), tuple(ends), tuple(steps))
    # That would go to oneDNN, which cannot slice through the blocks of a convolution's result.
    for axis, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if end - start < types[0].shape[axis]:
            x = sym.slice_axis(x, axis, start, end)
    return x


@OPERATORS.register("Gather")
def gather(x: Symbol, indices: Symbol, *, axis: int, types: list[TensorType]) -> Symbol:
    whole, chosen, result = (kind.shape for kind in types)
    taken = (*whole[:axis], *stored_shape(chosen), *whole[axis + 1 :])
    return reshaped(sym.take(x, indices, axis, mode="wrap"), taken, result)


def padded(x: Symbol, pads: Ints, value: float, mode: str = "constant") -> Symbol:
    """Pad the axes after the channels."""
    widths = (width for pair in zip(*halves(pads), strict=True) for width in pair)
    return sym.pad(x, mode=mode, pad_width=(0, 0, 0, 0, *widths), constant_value=value)


def _pads_natively(x: TensorType, *, pads: Ints, mode: str, value: float) -> bool:
    widest = list(map(max, *halves(pads)))
    fits = all(width < size for width, size in zip(widest, x.shape, strict=True))
    has_mode = mode in ("constant", "edge") or (mode == "reflect" and fits)
    return x.is_float and has_mode and len(widest) in (4, 5) and not any(widest[:2])


@OPERATORS.register("Pad", when=_pads_natively)
def pad(x: Symbol, *, pads: Ints, mode: str, value: float) -> Symbol:
    starts, ends = halves(pads)
    return padded(x, starts[2:] + ends[2:], value, mode)
