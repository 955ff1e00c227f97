"""Small random changes to inputs and weights, which simulate another framework's rounding."""

from collections.abc import Iterator, Mapping

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import PRODUCTS
from samegraph.graph.store import release_pages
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
        release_pages([array])
        return bool(is_binary or not -HUGE < low <= high < HUGE)

    return {k: x for k, x in arrays.items() if x.dtype == np.float32 and x.size and not is_mask(x)}


def perturbable_values(graph: Graph, inputs: Arrays) -> Arrays:
    """The perturbable inputs, parameters, and constants that serve as a layer's weights."""
    layers = (node for node in graph.nodes if node.op in _WEIGHTED)
    names = {*graph.parameters, *(name for node in layers for name in node.inputs[:3])}
    return perturbable(inputs) | perturbable({k: x for k, x in graph.weights.items() if k in names})


def random_changes(array: Array, size: float, random: np.random.Generator) -> Array:
    """Relative changes for the array's first elements, with a standard deviation of `size`."""
    # A uniform distribution of width 1 has a standard deviation of 1 / sqrt(12).
    return (random.random(min(array.size, _PERIOD), np.float32) - 0.5) * np.float32(size * 12**0.5)


class Perturbed(Mapping[str, Array]):
    """Arrays with their `random_changes` applied. Each is computed when it is read."""

    def __init__(self, arrays: Arrays, changes: Arrays) -> None:
        self._arrays, self._changes = arrays, changes

    def __getitem__(self, name: str) -> Array:
        array = self._arrays[name]
        changed = np.resize(self._changes[name], array.shape)
        changed *= array
        changed += array
        return changed

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def opposite(self) -> "Perturbed":
        """The same arrays, with the sign of every change reversed."""
        return Perturbed(self._arrays, {name: -x for name, x in self._changes.items()})


def perturbed(arrays: Arrays, size: float, random: np.random.Generator) -> Arrays:
    """Copies of the arrays, with `random_changes` applied."""
    changes = {name: random_changes(x, size, random) for name, x in arrays.items()}
    return dict(Perturbed(arrays, changes))
