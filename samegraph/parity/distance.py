"""Measures the error of a tensor, and sets floors: the minimum divisors of relative errors."""

import math
from statistics import median
from typing import NamedTuple

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph

ROUNDOFF = 2.0**-24
"""The relative error of one rounding to float32."""
MIN_BOUND = 512 * ROUNDOFF
"""The minimum relative error allowed, since frameworks add thousands of terms in any order."""
MAX_USEFUL_BOUND = 0.5
"""The largest useful bound. With a bound of 1, a gradient of all zeros would pass."""
HUGE = 1e30
"""A value of this size or more stands for infinity, as in an attention mask."""
UNDERFLOW = 1e-32
"""The minimum divisor of any error.

The rounding errors of smaller values approach float32's subnormals, which frameworks flush to zero.
"""
# Maps a float32 exponent field to its power of two, which undoes `as_exponents`.
_POWERS_OF_TWO = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
# A gradient's floor, as a fraction of the typical gradient of its node's weights.
_FLOOR_SHARE = 0.1
# A running statistic's floor is at least this fraction of its stored value. `MIN_BOUND` then allows
# that value an error of eight times `ROUNDOFF`.
_STORED_SHARE = 8 * ROUNDOFF / MIN_BOUND
# A gradient below this fraction of the median gradient counts as zero. The fraction is far below
# any true gradient, and far above float64's rounding.
_VANISHING_SHARE = 1e-10


class Distance(NamedTuple):
    """The relative and the absolute error of one tensor."""

    relative: float
    absolute: float
    """The largest difference between two elements."""


def norm(array: Array) -> float:
    """The L2 norm, accumulated in float64."""
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def rms(array: Array) -> float:
    """The root mean square of the values that do not stand for infinity."""
    if not (total := norm(array)) < HUGE:
        array = array[_special_kinds(array) == 0]
        total = norm(array)
    return total / math.sqrt(max(array.size, 1))


def distance(
    actual: Array, expected: Array, floor: float = 0, exponents: Array | None = None
) -> Distance:
    """Measure the relative and absolute error of `actual`.

    The relative error is `norm(actual - expected) / max(norm(expected), floor)`. `exponents` gives
    each element a scale (see `scales.py`). An element whose scale is below the tensor's RMS has its
    difference divided by that scale instead, so that large elements do not hide its error.

    For integers the relative error is the fraction of elements that differ, raised so that a single
    one exceeds `MIN_BOUND`. No error is ever NaN, which would make every comparison false.
    """
    if actual.shape != expected.shape:
        return Distance(math.inf, math.inf)
    if expected.dtype.kind != "f":
        if not (differing := np.count_nonzero(actual != expected)):
            return Distance(0, 0)
        largest = np.abs(actual.astype(float) - expected).max()
        return Distance(max(float(differing) / expected.size, 2 * MIN_BOUND), float(largest))
    with np.errstate(all="ignore"):
        size = norm(expected)
        # Require huge values and NaNs at the same positions and with the same signs. Then zero
        # them, so that they do not dominate the norm.
        if not size < HUGE:
            kinds = _special_kinds(expected)
            if not np.array_equal(_special_kinds(actual), kinds):
                return Distance(math.inf, math.inf)
            actual, expected = (np.where(kinds == 0, x, 0) for x in (actual, expected))
            size = norm(expected)
        difference = np.asarray(actual - expected)
        largest = float(max(difference.max(initial=0), -difference.min(initial=0)))
        if not math.isfinite(largest):
            return Distance(math.inf, math.inf)
        if not largest:
            return Distance(0, 0)
        root = math.sqrt(expected.size)
        usual = max(size / root, floor / root, UNDERFLOW)
        if exponents is None:
            return Distance(norm(difference) / root / usual, largest)
        sizes = np.minimum(_POWERS_OF_TWO[exponents], np.float32(usual))
        return Distance(norm(np.asarray(difference / sizes)) / root, largest)


def relative_error(
    actual: Array, expected: Array, floor: float = 0, exponents: Array | None = None
) -> float:
    """The relative part of `distance`."""
    return distance(actual, expected, floor, exponents).relative


def as_exponents(sizes: Array) -> Array:
    """Round positive sizes to powers of two, and return the exponents in one byte each."""
    bits = np.asarray(sizes * math.sqrt(2), np.float32).view(np.uint32)
    return np.asarray(bits >> 23).astype(np.uint8)  # float32's own exponent field


def _special_kinds(array: Array) -> Array:
    """Classify each element: 0 is ordinary, 1 huge, 2 huge and negative, and 3 NaN."""
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return np.select([wide >= HUGE, wide <= -HUGE, np.isnan(wide)], [1, 2, 3], 0)


def gradient_floors(graph: Graph, gradients: Arrays) -> dict[str, float]:
    """Return a floor for each gradient whose true value may be zero, leaving only rounding error.

    A floor is the smallest norm by which `distance` divides the error. A bias before batch norm has
    a zero gradient, and takes its floor from the gradients of its node's other weights. A bias on
    attention's keys also has a zero gradient, but may be its node's only weight, so it takes its
    floor from the median gradient of the whole graph.
    """
    roots = {name: math.sqrt(array.size) for name, array in gradients.items()}
    sizes = {name: norm(array) / roots[name] for name, array in gradients.items()}
    sizes = {name: size for name, size in sizes.items() if size < HUGE}
    usual = median(sizes.values()) if sizes else 0
    vanishing = {name for name, size in sizes.items() if size < _VANISHING_SHARE * usual}
    typical = dict.fromkeys(vanishing, usual)
    for node in graph.nodes:
        # In a node with several weights, the largest of their gradients counts as the typical one.
        names = [name for name in node.inputs[1:] if name in sizes]
        if len(names) > 1:
            largest = max(sizes[name] for name in names)
            typical |= {name: max(largest, typical.get(name, 0)) for name in names}
    # Give vanishing gradients the whole typical size as their floor, not a tenth of it. A gradient
    # that is all noise would otherwise set the bound of every other gradient, and come nearest to
    # that bound. Treat a batch norm's shift alike: the next batch norm removes most of its effect.
    noisy = vanishing | {node.inputs[2] for node in graph.nodes_of("BatchNormalization")}
    shares = {name: 1 if name in noisy else _FLOOR_SHARE for name in typical}
    return {name: shares[name] * size * roots[name] for name, size in typical.items()}


def statistic_floors(graph: Graph, changes: Arrays) -> dict[str, float]:
    """Return a floor for the change that one batch makes to each running statistic.

    The change is near zero if the statistic already matches the batch. Its rounding error is not:
    that is proportional to the batch's statistic and to the stored value. So the floor comes from
    the sizes of those two.
    """
    if not graph.training:
        return {}
    floors = {}
    for node in graph.nodes_of("BatchNormalization"):
        mean, variance = node.inputs[3:]
        rate = 1 - node.attributes["momentum"]
        # Recover the batch's contribution, rate * batch statistic, from the change.
        added = {x: changes[x] + rate * graph.weights[x] for x in (mean, variance)}
        deviation = np.sqrt(np.abs(rate * added[variance]))
        for name, size in ((mean, np.hypot(added[mean], deviation)), (variance, added[variance])):
            floors[name] = max(norm(size), norm(graph.weights[name]) * _STORED_SHARE)
    return floors
