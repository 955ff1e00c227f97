"""Chooses what each element's error is divided by, so that large values hide no small errors.

A small element is normally divided by its own size. But if it is small because its terms cancel,
its rounding error is that of the large terms. How far it moves when the inputs are perturbed (its
*noise*) tells the two cases apart.
"""

import math

import numpy as np

from samegraph.graph.model import Array
from samegraph.graph.passes.layout import SPATIAL
from samegraph.parity.distance import HUGE, UNDERFLOW, as_exponents

# A value within this factor of the tensor's RMS is divided by the RMS, not by its own size.
_OWN_SIZE_MULTIPLE = 8
# With this many pixels in a channel, the largest is unlikely to be small by chance.
_ENOUGH_PIXELS = 4
_SAMPLED = 20_000
_NARROW_DOUBLINGS = 6


def element_exponents(
    expected: Array, sensitivity: Array | float, op: str, floor: float = 0, by_chance: float = 0
) -> Array:
    """The `exponents` that `distance` takes, for a tensor that the operator `op` made.

    No size is below `sensitivity` (the size that an element's noise implies) or below `floor`. The
    smallest `by_chance` fraction of the sizes may be small by chance, so those are raised to the
    smallest of the remaining sizes.
    """
    with np.errstate(all="ignore"):
        sizes = np.asarray(np.abs(expected, dtype=np.float32) * _OWN_SIZE_MULTIPLE)
        np.fmax(sizes, sensitivity, out=sizes)
    np.fmin(sizes, HUGE, out=sizes)
    # Use one size for each channel, since spatial kernels spread their errors within a channel.
    if op in SPATIAL and sizes.ndim > 3:
        by_chance = 0 if math.prod(sizes.shape[2:]) >= _ENOUGH_PIXELS else by_chance
        sizes = sizes.max(tuple(range(2, sizes.ndim)), keepdims=True)
    sample = sizes.reshape(-1)[:: sizes.size // _SAMPLED | 1]
    sample = np.sort(sample[sample > 0])
    if not sample.size:
        return as_exponents(np.asarray(HUGE))
    if by_chance:
        floor = max(floor, sample[min(int(by_chance * sample.size) + 2, sample.size - 1)])
    else:  # an exact zero has no size of its own
        sizes[sizes == 0] = sample[sample.size // 100]
    return as_exponents(np.maximum(sizes, np.float32(max(floor, UNDERFLOW))))


def for_narrow_precision(exponents: Array) -> Array:
    """Raise the exponents for a narrow precision, to at least float16's smallest normal number."""
    least = as_exponents(np.asarray(np.finfo(np.float16).tiny))
    return np.asarray(np.maximum(np.minimum(exponents, 240) + _NARROW_DOUBLINGS, least), np.uint8)
