"""Small random changes to inputs and weights, which simulate another framework's rounding."""

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import PRODUCTS
from samegraph.parity.distance import HUGE, ROUNDOFF

USUAL_SIZE = 8 * ROUNDOFF
"""The relative size of a perturbation that simulates rounding in float32."""
_WEIGHTED = (*PRODUCTS, "BatchNormalization", "GroupNormalization", "LayerNormalization")
# Draw at most this many random numbers for an array, and repeat them to fill it. The count is a
# prime, so that the repeats line up with no axis.
_PERIOD = 65_521


def perturbable(arrays: Arrays) -> Arrays:
    """Select the arrays that may be perturbed: those in float32 that are not masks.

    Masks are left out because their zeros and ones are exact, and their huge values would overflow.
    """

    def is_mask(array: Array) -> bool:
        low, high = array.min(), array.max()
        is_binary = high == 1 and low in (0, 1) and array.ndim > 1 and np.isin(array, (0, 1)).all()
        return bool(is_binary or not -HUGE < low <= high < HUGE)

    return {k: x for k, x in arrays.items() if x.dtype == np.float32 and x.size and not is_mask(x)}


def perturbable_values(graph: Graph, inputs: Arrays) -> Arrays:
    """The perturbable inputs, parameters, and constants that serve as a layer's weights."""
    layers = (node for node in graph.nodes if node.op in _WEIGHTED)
    names = {*graph.parameters, *(name for node in layers for name in node.inputs[:3])}
    return perturbable(inputs) | perturbable({k: x for k, x in graph.weights.items() if k in names})


def random_change(array: Array, size: float, random: np.random.Generator) -> Array:
    """A random change to each element, whose standard deviation is `size` times the element."""
    # A uniform distribution of width 1 has a standard deviation of 1 / sqrt(12).
    draws = (random.random(min(array.size, _PERIOD), np.float32) - 0.5) * np.float32(size * 12**0.5)
    change = np.resize(draws, array.shape)
    change *= array
    return change


def perturbed(arrays: Arrays, size: float, random: np.random.Generator) -> Arrays:
    """Each array plus a `random_change` of it."""
    return {name: np.asarray(x + random_change(x, size, random)) for name, x in arrays.items()}
