"""Padding arithmetic. Pads are as in ONNX: every axis's start, then every axis's end."""

from collections.abc import Sequence

Ints = Sequence[int]


def halves(pads: Ints) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Split pads into those at the starts and those at the ends."""
    middle = len(pads) // 2
    return tuple(pads[:middle]), tuple(pads[middle:])


def spans(kernel: Ints, dilations: Ints) -> tuple[int, ...]:
    """Return how many positions a dilated window covers along each axis."""
    return tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))


def same_pads(sizes: Ints, window: Ints, strides: Ints, upper: bool = True) -> tuple[int, ...]:
    """Return pads that give ceil(size / stride) outputs.

    If an axis needs an odd amount, the extra element goes at its end if `upper`, else at its start.
    """
    totals = [
        max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, window, strides, strict=True)
    ]
    smaller = [total // 2 for total in totals]
    larger = [total - total // 2 for total in totals]
    return (*smaller, *larger) if upper else (*larger, *smaller)


def ceil_mode_pads(sizes: Ints, window: Ints, strides: Ints, pads: Ints) -> tuple[int, ...]:
    """Return pads with which rounding down gives the windows that `ceil_mode` would."""
    starts, ends = halves(pads)
    widened = []
    for size, span, stride, start, end in zip(sizes, window, strides, starts, ends, strict=True):
        last = -(-(size + start + end - span) // stride) * stride
        if last >= size + start:  # a window may not begin in the end padding
            last -= stride
        widened.append(max(end, last + span - size - start))
    return (*starts, *widened)


def used_pads(sizes: Ints, window: Ints, strides: Ints, pads: Ints) -> tuple[int, ...]:
    """Return the pads without the end padding that no window reaches."""
    starts, ends = halves(pads)
    used = [
        max(end - (size + start + end - span) % stride, 0)
        for size, span, stride, start, end in zip(sizes, window, strides, starts, ends, strict=True)
    ]
    return (*starts, *used)
