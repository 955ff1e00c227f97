"""How far one tensor is from another."""

import math

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph

ROUNDOFF = 2.0**-24
"""The relative error of one rounding to float32."""
LEAST_BOUND = 512 * ROUNDOFF
"""No bound is tighter: frameworks add up thousands of terms, each in its own order."""
_FLOOR_SHARE = 0.1


def norm(array: Array) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def relative_error(actual: Array, expected: Array, floor: float = 0) -> float:
    """The L2 norm of the difference over that of `expected`. Never NaN, which passes no test."""
    if actual.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        difference = norm(actual - expected)
    if not math.isfinite(difference):
        return math.inf
    scale = max(norm(expected), floor)
    return difference / scale if scale else math.inf if difference else 0.0


def gradient_floors(graph: Graph, gradients: Arrays) -> dict[str, float]:
    """The least divisor for each weight's gradient, from the other weights of its node.

    A bias before batch norm has a true gradient of zero, so all that is computed is noise.
    """
    floors = {}
    for node in graph.nodes:
        names = [name for name in node.inputs[1:] if name in gradients]
        roots = {name: math.sqrt(gradients[name].size) for name in names}
        if len(names) > 1:
            typical = max(norm(gradients[name]) / roots[name] for name in names)
            floors.update({name: _FLOOR_SHARE * typical * roots[name] for name in names})
    return floors
