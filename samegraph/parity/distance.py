"""How far one tensor is from another."""

import math
from statistics import median
from typing import NamedTuple

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph

ROUNDOFF = 2.0**-24
"""The relative error of one rounding to float32."""
LEAST_BOUND = 512 * ROUNDOFF
"""The tightest bound. Frameworks add up thousands of terms, each in its own order."""
WIDEST_BOUND = 0.5
"""A wider bound detects almost nothing: at 1, a gradient of zeros would pass."""
HUGE = 1e30
"""A value of this size or more stands for infinity, as in an attention mask."""
UNDERFLOW = 1e-32
"""The smallest divisor of an error. Frameworks flush a few roundings of this value to zero."""
_POWERS_OF_TWO = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
_FLOOR_SHARE = 0.1
_STORED_SHARE = 8 * ROUNDOFF / LEAST_BOUND  # allows a stored value to be eight roundings off
_VANISHING_SHARE = 1e-10  # far below any true gradient, and far above float64's rounding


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
    """The errors of `actual`. They are never NaN, which would make every comparison false.

    The relative error is the L2 norm of the difference, divided by the norm of `expected` or by
    `floor`, whichever is larger. With `exponents` (see `scales.py`), small elements are divided by
    their own size instead. For integers it is the fraction of elements that differ, raised so that
    a single difference exceeds `LEAST_BOUND`.
    """
    if actual.shape != expected.shape:
        return Distance(math.inf, math.inf)
    if expected.dtype.kind != "f":
        if not (differing := np.count_nonzero(actual != expected)):
            return Distance(0, 0)
        largest = np.abs(actual.astype(float) - expected).max()
        return Distance(max(float(differing) / expected.size, 2 * LEAST_BOUND), float(largest))
    with np.errstate(all="ignore"):
        size = norm(expected)
        # Infinities, NaNs and huge values must match in kind. Then zero them, so that they do not
        # hide errors in the other elements.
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
    """Positive sizes, rounded to powers of two and stored in one byte each."""
    bits = np.asarray(sizes * math.sqrt(2), np.float32).view(np.uint32)
    return np.asarray(bits >> 23).astype(np.uint8)  # float32's own exponent field


def _special_kinds(array: Array) -> Array:
    """Classify each element: 0 is ordinary, 1 huge, 2 huge and negative, and 3 NaN."""
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return np.select([wide >= HUGE, wide <= -HUGE, np.isnan(wide)], [1, 2, 3], 0)


def gradient_floors(graph: Graph, gradients: Arrays) -> dict[str, float]:
    """Return a floor for each gradient that may be zero apart from rounding.

    A floor is the smallest norm by which `distance` divides the error. A bias before batch norm
    takes its floor from the other weights of its node. A bias on attention's keys may be its node's
    only weight, and takes its floor from the whole graph.
    """
    roots = {name: math.sqrt(array.size) for name, array in gradients.items()}
    sizes = {name: norm(array) / roots[name] for name, array in gradients.items()}
    sizes = {name: size for name, size in sizes.items() if size < HUGE}
    usual = median(sizes.values()) if sizes else 0
    vanishing = {name for name, size in sizes.items() if size < _VANISHING_SHARE * usual}
    typical = dict.fromkeys(vanishing, usual)
    for node in graph.nodes:
        names = [name for name in node.inputs[1:] if name in sizes]
        if len(names) > 1:
            largest = max(sizes[name] for name in names)
            typical |= {name: max(largest, typical.get(name, 0)) for name in names}
    # Give vanishing gradients and batch norm's shifts the whole typical size as their floor, and
    # the others a fraction of it. A vanishing gradient is all noise, so it would otherwise set the
    # other gradients' bounds and come closest to failing. So would a batch norm's shift, since the
    # next batch norm removes most of its effect.
    noisy = vanishing | {node.inputs[2] for node in graph.nodes_of("BatchNormalization")}
    shares = {name: 1 if name in noisy else _FLOOR_SHARE for name in typical}
    return {name: shares[name] * size * roots[name] for name, size in typical.items()}


def statistic_floors(graph: Graph, changes: Arrays) -> dict[str, float]:
    """Return a floor (see `gradient_floors`) for the change in each running statistic.

    The change is near zero if the statistic already matches the batch. Its rounding error is not:
    that is proportional to the size of the batch's statistic and of the running statistic.
    """
    if not graph.training:
        return {}
    floors = {}
    for node in graph.nodes_of("BatchNormalization"):
        mean, variance = node.inputs[3:]
        rate = 1 - node.attributes["momentum"]
        added = {x: changes[x] + rate * graph.weights[x] for x in (mean, variance)}
        deviation = np.sqrt(np.abs(rate * added[variance]))
        for name, size in ((mean, np.hypot(added[mean], deviation)), (variance, added[variance])):
            floors[name] = max(norm(size), norm(graph.weights[name]) * _STORED_SHARE)
    return floors
