"""Convolutions and pools. Those over one axis become 2-D, with a height of one."""

import math
import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor, concat, stack
from samegraph.graph.decompositions import spatial as decomposed
from samegraph.graph.decompositions.norms import by_channel
from samegraph.graph.padding import Ints, ceil_mode_pads, halves, same_pads, spans

from .indexing import gather_elements
from .table import reads

# A dilated pool becomes one slice for each element of its window, so limit their number.
_LARGEST_UNROLLED_WINDOW = 4096


@dataclass(frozen=True)
class _Window:
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    """The pads that the file states or implies."""
    reach: tuple[int, ...]
    """The pads, with what `ceil_mode` adds."""

    @property
    def attributes(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "strides": self.strides, "pads": self.reach}

    @property
    def is_dilated(self) -> bool:
        is_dilated = spans(self.kernel, self.dilations) != self.kernel
        if is_dilated and math.prod(self.kernel) > _LARGEST_UNROLLED_WINDOW:
            raise Unsupported("so large a dilated window is not supported")
        return is_dilated


def _planar(x: Tensor) -> Tensor:
    """Give a tensor with one spatial axis a second one, of height one."""
    if x.rank not in (3, 4, 5):
        raise Unsupported("only one to three spatial axes are supported")
    return x.reshape(*x.shape[:2], 1, x.shape[2]) if x.rank == 3 else x


def _like(y: Tensor, x: Tensor) -> Tensor:
    """Remove from the result `y` the axis that `_planar` added to the input `x`, if any."""
    return y.reshape(*y.shape[:2], y.shape[3]) if x.rank == 3 else y


def _per_axis(x: Tensor, given: Ints | None, default: int) -> tuple[int, ...]:
    """Return a window attribute's value for each spatial axis of `_planar(x)`.

    `default` is also the smallest valid value.
    """
    values = tuple(given or (default,) * (x.rank - 2))
    if len(values) != x.rank - 2 or min(values) < default:
        raise BadModel(f"{list(values)} does not suit a window over {x.rank - 2} axes")
    return (default, *values) if x.rank == 3 else values


def _window(
    x: Tensor,
    kernel: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> _Window:
    sizes = _planar(x).shape[2:]
    size, step, gap = (_per_axis(x, given, 1) for given in (kernel, strides, dilations))
    starts, ends = (_per_axis(x, side, 0) for side in halves(pads))
    stated = reach = starts + ends
    if auto_pad.startswith("SAME"):
        stated = reach = same_pads(sizes, spans(size, gap), step, upper=auto_pad == "SAME_UPPER")
    elif auto_pad == "VALID":
        stated = reach = (0,) * len(stated)
        if ceil_mode and any(ceil_mode_pads(sizes, spans(size, gap), step, stated)):
            raise Unsupported("ONNX and ONNX Runtime disagree on VALID with ceil_mode")
    elif ceil_mode:
        reach = ceil_mode_pads(sizes, spans(size, gap), step, stated)
    return _Window(size, step, gap, stated, reach)


def _real_bias(b: Tensor | None) -> list[Tensor]:
    # Drop a constant bias of zeros, which PyTorch's exporter adds to a convolution that has none.
    return [] if b is None or (b.is_constant and not b.static().any()) else [b]


@reads("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **settings: Any,
) -> Tensor:
    window = _window(x, w.shape[2:], **settings)
    attributes = {"dilations": window.dilations, "groups": group, "filters": w.shape[0]}
    y = _planar(x).apply("Conv", _planar(w), *_real_bias(b), **window.attributes, **attributes)
    return _like(y, x)


@reads("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "NOTSET",
    **settings: Any,
) -> Tensor:
    window, images = _window(x, w.shape[2:], **settings), _planar(x)
    extra, sizes = np.array(_per_axis(x, output_padding, 0)), np.array(images.shape[2:])
    starts, ends = map(np.array, halves(window.pads))
    if output_shape or auto_pad.startswith("SAME"):
        whole = (sizes - 1) * window.strides + spans(window.kernel, window.dilations) + extra
        given = output_shape[2 - x.rank :]
        total = whole - (_per_axis(x, given, 1) if given else sizes * window.strides)
        smaller = np.maximum(total, 0) // 2
        starts = smaller if auto_pad == "SAME_UPPER" else np.maximum(total, 0) - smaller
        ends = total - starts
    # Split the padding into what frameworks accept: a symmetric `pad`, and an output padding
    # (`more`) below the stride. The remainder is cropped from the result or added to it.
    ends = ends - extra
    pad = np.minimum(starts, np.maximum(ends + window.strides - 1, 0))
    more = np.clip(pad - ends, 0, np.array(window.strides) - 1)
    added = pad - ends - more
    # If padding is added to the result, add the bias afterwards, so that the padding gets it too.
    bias = _real_bias(b)
    y = images.apply(
        "ConvTranspose",
        _planar(w),
        *([] if (added > 0).any() else bias),
        **replace(window, reach=(*pad.tolist(), *pad.tolist())).attributes,
        dilations=window.dilations,
        output_padding=tuple(more.tolist()),
        groups=group,
        filters=w.shape[1] * group,
    ).pad((pad - starts).tolist(), added.tolist())
    return _like(y + by_channel(bias[0], y) if bias and (added > 0).any() else y, x)


@reads("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Ints, storage_order: int = 0, output_count: int, **settings: Any
) -> list[Tensor]:
    window, images = _window(x, kernel_shape, **settings), _planar(x)
    if window.is_dilated:
        y = decomposed.max_pool(images, **window.attributes, dilations=window.dilations)
    else:
        y = images.apply("MaxPool", **window.attributes)
    if output_count == 1:
        return [_like(y, x)]
    return [_like(y, x), _like(_offsets_of_maxima(images, window, storage_order), x)]


def _offsets_of_maxima(images: Tensor, window: _Window, is_column_major: int) -> Tensor:
    """The offset in `images` of each window's first maximum."""
    if math.prod(window.kernel) > _LARGEST_UNROLLED_WINDOW or not images.type.is_float:
        raise Unsupported("indices are not supported for integers or so large a window")
    builder, (batch, channels, *sizes) = images.builder, images.shape
    pixels = builder.arange(math.prod(sizes)).static()
    order: Any = "F" if is_column_major else "C"
    offsets = builder.constant(pixels.reshape((1, 1, *sizes), order=order))

    def in_windows(x: Tensor, filling: float) -> list[Tensor]:
        padded = x.pad(*halves(window.reach), filling)
        return [*decomposed.window_entries(padded, window.kernel, window.strides, window.dilations)]

    first = stack(in_windows(images, -math.inf), 0).apply("ArgMax", axis=0)
    chosen = gather_elements(
        concat(in_windows(offsets, 0), 0), first.reshape(-1, 1, *first.shape[3:])
    )
    planes = builder.arange(batch * channels).reshape(-1, *[1] * (images.rank - 1)) * pixels.size
    return (chosen + planes).reshape(*first.shape[1:])


def _window_sums(images: Tensor, window: _Window) -> Tensor:
    padded = images.pad(*halves(window.reach))
    if window.is_dilated:
        entries = decomposed.window_entries(padded, window.kernel, window.strides, window.dilations)
        return reduce(operator.add, entries)
    unpadded = replace(window, reach=(0,) * len(window.reach)).attributes
    return padded.apply("AveragePool", **unpadded, count_pads=True) * math.prod(window.kernel)


@reads("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Ints, count_include_pad: int = 0, **settings: Any
) -> Tensor:
    window, images = _window(x, kernel_shape, **settings), _planar(x)
    is_plain = not any(window.reach) and not window.is_dilated
    if is_plain and images.rank == 4 and window.kernel == images.shape[2:]:
        return _like(images.apply("GlobalAveragePool"), x)
    if is_plain and set(window.kernel + window.strides) == {1}:
        return x
    if not window.is_dilated and (window.reach == window.pads or not count_include_pad):
        count_pads = bool(count_include_pad) or is_plain
        return _like(images.apply("AveragePool", **window.attributes, count_pads=count_pads), x)
    if window.is_dilated and count_include_pad and window.reach != window.pads:
        raise Unsupported("ONNX and ONNX Runtime disagree on a dilated window that overhangs")
    # Divide each window's sum by its element count, which excludes padding added by `ceil_mode`.
    sums = _window_sums(images, window)
    sides = (*halves(window.pads), halves(window.reach)[1])
    counted = [
        np.repeat([count_include_pad, 1, count_include_pad, 0], [start, size, end, far - end])
        for size, start, end, far in zip(images.shape[2:], *sides, strict=True)
    ]
    counts = decomposed.window_counts(counted, window.kernel, window.strides, window.dilations)
    return _like(sums / counts, x)


@reads("LpPool")
def lp_pool(x: Tensor, *, kernel_shape: Ints, p: int = 2, **settings: Any) -> Tensor:
    powers = _planar(x).apply("Abs").apply("Pow", p)
    return _like(_window_sums(powers, _window(x, kernel_shape, **settings)).apply("Pow", 1 / p), x)


@reads("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    sums = x.apply("Abs").apply("Pow", p).reduce("ReduceSum", range(2, x.rank))
    return sums.apply("Pow", 1 / p)
