"""Lets Keras's recurrent layers own their weights, in place of the nodes that rearrange them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from samegraph.graph.constants import FOLDED
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.passes.layout import Layout
from samegraph.graph.passes.modes import pruned
from samegraph.graph.shapes import GATES

_REARRANGING = ("Concat", "Gather", "Reshape", "ReduceSum", "Slice", "Transpose")


@dataclass(frozen=True)
class RecurrentLayout(Layout):
    """Also stores the recurrent parameters as Keras does, which keeps the sum of two biases.

    `restore` is therefore right for gradients, but gives each bias the value of that sum.
    """

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of Keras's weights."""
    positions: Arrays = field(default_factory=dict)
    """For each element of a parameter, its index in those weights, laid end to end."""

    def store(self, arrays: Arrays) -> Arrays:
        stored = super().store(arrays)
        if not self.positions.keys() & stored.keys():
            return stored
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        row = np.zeros(sum(sizes), stored[next(iter(self.positions))].dtype)
        for name, positions in self.positions.items():
            np.add.at(row, positions, stored.pop(name))
        parts = zip(self.shapes.items(), np.split(row, np.cumsum(sizes)[:-1]), strict=True)
        return stored | {name: part.reshape(shape) for (name, shape), part in parts}

    def restore(self, arrays: Arrays) -> Arrays:
        arrays = dict(arrays)
        if self.shapes.keys() & arrays.keys():
            row = np.concatenate([arrays.pop(name).ravel() for name in self.shapes])
            arrays |= {name: row[positions] for name, positions in self.positions.items()}
        return super().restore(arrays)


def with_recurrent_weights(graph: Graph, layout: Layout) -> tuple[Graph, Layout] | None:
    """Replace the recurrent layers' computed weights with parameters.

    Returns None if those would not train as the original ones do, as when layers share a weight.
    """
    layers = [node for node in graph.nodes if node.op in GATES]
    computed = [x for node in layers for x in node.inputs[1:4] if x not in graph.weights]
    if not computed:
        return graph, layout
    arranging = pruned(replace(graph, inputs=(), outputs=tuple(computed)))
    rest = pruned(replace(graph, nodes=tuple(x for x in graph.nodes if x.output not in computed)))
    is_separate = rest.weights.keys().isdisjoint(arranging.parameters)
    is_stored = arranging.types.keys().isdisjoint(graph.inputs)
    only_rearranges = all(node.op in _REARRANGING for node in arranging.nodes)
    if not (is_separate and is_stored and only_rearranges) or len(set(computed)) < len(computed):
        return None
    if (positions := _positions(arranging)) is None:
        return None
    shapes = {name: graph.types[name].shape for name in computed}
    stored = RecurrentLayout({}, shapes, positions).store(arranging.weights)
    weights = rest.weights | {name: stored[name] for name in computed}
    rest = replace(rest, weights=weights, parameters=(*rest.parameters, *computed))
    return rest, RecurrentLayout(layout.orders, shapes, positions)


def _positions(arranging: Graph) -> Arrays | None:
    """Find where each parameter's elements arrive in the graph's outputs, laid end to end.

    Returns None unless each arrives in exactly one place, and the outputs hold nothing else.
    """
    zeros = {name: np.zeros(arranging.types[name].shape, int) for name in arranging.parameters}
    unreached = np.ones(sum(arranging.types[name].size for name in arranging.outputs), bool)
    positions = {}
    for name, array in zeros.items():
        # Number this parameter's elements, and follow them through each term of the biases' sum.
        numbers = np.arange(1, array.size + 1)
        numbered = zeros | {name: numbers.reshape(array.shape)}
        rows = np.stack([_evaluated(arranging, numbered, term) for term in (0, 1)])
        terms, places = np.nonzero(rows)
        arrived, places = np.unique([rows[terms, places], places], axis=1)
        if not np.array_equal(arrived, numbers):
            return None
        positions[name] = places.astype(int).reshape(array.shape)
        unreached[positions[name]] = False
    return None if unreached.any() else positions


def _evaluated(graph: Graph, parameters: Arrays, term: int) -> Array:
    """The outputs laid end to end, with each sum replaced by one of its terms."""
    values = graph.weights | parameters
    for node in graph.nodes:
        x, *others = (values[name] for name in node.inputs)
        if node.op == "ReduceSum":
            for axis in node.attributes["axes"]:
                x = x.take([term], axis, mode="clip")
        values[node.output] = FOLDED[node.op](x, *others, **node.attributes)
    return np.concatenate([values[name].ravel() for name in graph.outputs])
