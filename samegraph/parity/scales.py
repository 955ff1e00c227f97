"""Chooses the scale that each element's error is divided by.

With one scale for a whole tensor, its large elements would hide errors in its small ones. So a
small element gets a small scale, unless it is small only because large terms cancel: then its
rounding error is that of the large terms. Perturbing the inputs tells the two apart, since it moves
an element of the second sort much further.

Scales are rounded to powers of two, and stored as their exponents.
"""

import math

import numpy as np

from samegraph.graph.model import Array
from samegraph.graph.passes.layout import SPATIAL
from samegraph.parity.distance import HUGE, UNDERFLOW, as_exponents

# An element's scale is at least this many times its value. So an element within this factor of the
# tensor's RMS is simply divided by the RMS.
_OWN_SIZE_MULTIPLE = 8
# In a channel with this many pixels, the largest value is unlikely to be small by chance.
_ENOUGH_PIXELS = 4
# Quantiles of the scales are estimated from about this many elements.
_SAMPLED = 20_000
# In tf32, fp16 and bf16, each scale is doubled this many times.
_NARROW_DOUBLINGS = 6


def element_exponents(
    expected: Array, sensitivity: Array | float, op: str, floor: float = 0, by_chance: float = 0
) -> Array:
    """Compute the `exponents` that `distance` takes, for a result of the operator `op`.

    An element's scale is the largest of a multiple of its value, its `sensitivity` (the scale that
    its measured noise calls for) and `floor`. `by_chance` is the fraction of the scales that may be
    small by chance. Those smallest scales are raised to the next larger one.
    """
    with np.errstate(all="ignore"):
        sizes = np.asarray(np.abs(expected, dtype=np.float32) * _OWN_SIZE_MULTIPLE)
        np.fmax(sizes, sensitivity, out=sizes)
    np.fmin(sizes, HUGE, out=sizes)
    # Use one scale for each channel, since spatial kernels spread their errors within a channel.
    if op in SPATIAL and sizes.ndim > 3:
        by_chance = 0 if math.prod(sizes.shape[2:]) >= _ENOUGH_PIXELS else by_chance
        sizes = sizes.max(tuple(range(2, sizes.ndim)), keepdims=True)
    sample = sizes.reshape(-1)[:: sizes.size // _SAMPLED | 1]
    sample = np.sort(sample[sample > 0])
    # If every scale is zero, return a huge one. `distance` caps it at the tensor's own scale.
    if not sample.size:
        return as_exponents(np.asarray(HUGE))
    if by_chance:
        floor = max(floor, sample[min(int(by_chance * sample.size) + 2, sample.size - 1)])
    else:
        # An exact zero has no scale of its own, so give it the first percentile of the others.
        sizes[sizes == 0] = sample[sample.size // 100]
    return as_exponents(np.maximum(sizes, np.float32(max(floor, UNDERFLOW))))


def for_narrow_precision(exponents: Array) -> Array:
    """Multiply the scales by 64, and raise them to at least float16's smallest normal number."""
    least = as_exponents(np.asarray(np.finfo(np.float16).tiny))
    # Cap the exponents first, so that the sum stays a finite float32 exponent in one byte.
    return np.asarray(np.maximum(np.minimum(exponents, 240) + _NARROW_DOUBLINGS, least), np.uint8)
