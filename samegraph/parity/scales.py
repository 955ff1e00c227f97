"""The size that each element's error is measured against, so that large values hide no others.

An element may be small because its terms cancel, and then it rounds like the large ones. How far
it moves when the inputs are perturbed tells the two cases apart.
"""

import math

import numpy as np

from samegraph.graph.model import Array
from samegraph.graph.passes.layout import SPATIAL
from samegraph.parity.distance import HUGE, UNDERFLOW, as_exponents

_OWN_SIZE_MULTIPLE = 8  # so a value within this factor of the usual size is treated as usual
_ENOUGH_PIXELS = 4  # for their largest not to be small by chance
_SAMPLED = 20_000
_NARROW_DOUBLINGS = 6


def element_exponents(
    expected: Array, sensitivity: Array | float, op: str, floor: float = 0, by_chance: float = 0
) -> Array:
    """The `exponents` that `distance` takes, for a tensor that the operator `op` made.

    `sensitivity` is the size that each element's noise implies, and no size is under `floor`.
    The smallest `by_chance` share of the sizes may be small by chance, and is raised to the next.
    """
    with np.errstate(all="ignore"):
        sizes = np.asarray(np.abs(expected, dtype=np.float32) * _OWN_SIZE_MULTIPLE)
        np.fmax(sizes, sensitivity, out=sizes)
    np.fmin(sizes, HUGE, out=sizes)
    if op in SPATIAL and sizes.ndim > 3:  # these kernels spread their errors within a channel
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
