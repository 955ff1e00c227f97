"""How far one tensor is from another."""

import math
from statistics import median

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph

ROUNDOFF = 2.0**-24
"""The relative error of one rounding to float32."""
LEAST_BOUND = 512 * ROUNDOFF
"""No bound is tighter: frameworks add up thousands of terms, each in its own order."""
WIDEST_BOUND = 0.5
"""Beyond it a check has no power: at 1, a gradient of zeros would pass."""
HUGE = 1e30
"""From here on a value stands for infinity, as in an attention mask."""
_FLOOR_SHARE = 0.1
_VANISHING_SHARE = 1e-10  # far below any true gradient, and far above float64's rounding


def norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def relative_error(actual: Array, expected: Array, floor: float = 0) -> float:
    """The L2 norm of the difference over that of `expected`. Never NaN, which passes no test.

    Integers get the share that differ instead, and one is enough to exceed the least bound.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        differing = np.count_nonzero(actual != expected)
        return float(max(differing / expected.size, 2 * LEAST_BOUND)) if differing else 0.0
    with np.errstate(all="ignore"):
        scale = norm(expected)
        if not scale < HUGE:  # such entries must agree in kind, and must not drown the others
            kinds = _kinds(expected)
            if not np.array_equal(_kinds(actual), kinds):
                return math.inf
            actual, expected = actual[kinds == 0], expected[kinds == 0]
            scale = norm(expected)
        difference = norm(np.asarray(actual - expected))
    if not math.isfinite(difference):
        return math.inf
    scale = max(scale, floor)
    return difference / scale if scale else math.inf if difference else 0.0


def _kinds(array: Array) -> Array:
    wide = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return np.select([wide >= HUGE, wide <= -HUGE, np.isnan(wide)], [1, 2, 3], 0)


def gradient_floors(graph: Graph, gradients: Arrays) -> dict[str, float]:
    """The least divisor for each gradient whose true value may be zero, so that it is all noise.

    That of a bias before batch norm comes from the other weights of its node. A bias on
    attention's keys may have a node to itself, and takes its floor from the whole graph.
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
    # One that is all noise would else set the bound of every other, and come nearest to it.
    shares = {name: 1 if name in vanishing else _FLOOR_SHARE for name in typical}
    return {name: shares[name] * size * roots[name] for name, size in typical.items()}


def statistic_floors(graph: Graph) -> dict[str, float]:
    """The least divisor for the change of each running statistic, which may already be right.

    The rounding of a batch's statistics goes by their own size, however small the change.
    """
    floors = {}
    for node in graph.nodes_of("BatchNormalization") if graph.training else ():
        mean, variance = node.inputs[3:]
        spread = np.abs(graph.weights[variance])
        for name, size in ((mean, np.sqrt(spread)), (variance, spread)):
            floors[name] = _FLOOR_SHARE * (1 - node.attributes["momentum"]) * norm(size)
    return floors
