"""Padding for Keras, which knows only `valid` and `same`."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from samegraph.graph.padding import Ints, halves, same_pads, used_pads

LAST = "channels_last"


def around(spatial: Sequence[Any], batch: Any, channels: Any, data_format: str) -> tuple[Any, ...]:
    """Arrange the batch's, the channels' and the spatial values in the order of an image's axes."""
    return (batch, *spatial, channels) if data_format == LAST else (batch, channels, *spatial)


def spatial_axes(x: Any, data_format: str) -> tuple[int, ...]:
    first = 1 if data_format == LAST else 2
    return tuple(range(first, first + len(x.shape) - 2))


def sizes_of(x: Any, data_format: str) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in spatial_axes(x, data_format))


def padding_name(sizes: Ints, window: Ints, strides: Ints, pads: Ints) -> str | None:
    pads = used_pads(sizes, window, strides, pads)
    if not any(pads):
        return "valid"
    return "same" if pads == same_pads(sizes, window, strides) else None


def filled(x: Any, pads: Ints, data_format: str, value: float = 0) -> Any:
    """Pad explicitly, as `ZeroPadding2D` does in Keras's own models."""
    widths = around(list(zip(*halves(pads), strict=True)), (0, 0), (0, 0), data_format)
    return ops.pad(x, widths, constant_values=value)


def padded(
    x: Any, window: Ints, strides: Ints, pads: Ints, data_format: str, value: float = 0
) -> tuple[Any, str]:
    """The image, and the name of the padding that it still needs."""
    name = padding_name(sizes_of(x, data_format), window, strides, pads)
    return (x, name) if name else (filled(x, pads, data_format, value), "valid")
