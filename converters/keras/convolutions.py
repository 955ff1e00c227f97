"""Convolutions, by filters whose window comes first."""

from typing import Any

from keras import ops

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves, same_pads, spans

from .broadcasting import biased
from .table import OPERATORS
from .windows import LAST, around, padded, sizes_of


def _biased(y: Any, b: Any, data_format: str) -> Any:
    if b is None:
        return y
    if data_format != LAST:
        b = ops.reshape(b, around((1,) * (len(y.shape) - 2), 1, -1, data_format))
    return biased(y, b)


@OPERATORS.register("Conv")
def conv(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    groups: int,
    filters: int,
    data_format: str = LAST,
) -> Any:
    window = spans(kernel, dilations)
    x, padding = padded(x, window, strides, pads, data_format)
    dilations = tuple(step if size > 1 else 1 for size, step in zip(kernel, dilations, strict=True))
    convolve = ops.conv
    if groups > 1 and w.shape[-2] == 1 and len(kernel) == 2:
        # `depthwise_conv` wants equal strides, and a 1-D window has one row at any stride.
        is_row = sizes_of(x, data_format)[0] == window[0] == 1
        if is_row or strides[0] == strides[1]:
            convolve = ops.depthwise_conv
            strides = (strides[1],) * 2
            w = ops.reshape(w, (*kernel, groups, filters // groups))
    return _biased(convolve(x, w, tuple(strides), padding, data_format, dilations), b, data_format)


def _is_plain(*_: TensorType, groups: int, dilations: Ints, **__: Any) -> bool:
    return groups == max(dilations) == 1


@OPERATORS.register("ConvTranspose", when=_is_plain)
def conv_transpose(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    output_padding: Ints,
    types: list[TensorType],
    data_format: str = LAST,
    **_: Any,
) -> Any:
    sizes = sizes_of(types[-1], data_format)
    strides = tuple(strides)
    scaled = tuple(n * stride for n, stride in zip(sizes_of(x, data_format), strides, strict=True))
    starts = halves(pads)[0]
    if any(starts) and sizes == scaled and starts == halves(same_pads(sizes, kernel, strides))[0]:
        y = ops.conv_transpose(x, w, strides, "same", None, data_format)
    else:
        y = ops.conv_transpose(x, w, strides, "valid", tuple(output_padding), data_format)
        y = ops.slice(y, around(starts, 0, 0, data_format), types[-1].shape) if any(pads) else y
    return _biased(y, b, data_format)
