"""Evaluates a graph node by node, and holds only the tensors that later nodes read."""

from collections.abc import Iterator

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph
from samegraph.plugins import load_plugin


def operands_by_node(graph: Graph, inputs: Arrays) -> Iterator[list[Array]]:
    """Yield the values of each node's inputs, in the order of the nodes."""
    plain = load_plugin("converters.pytorch.plain")
    lowered = plain.lowered(graph)
    steps = iter(lowered.nodes)
    last_reads = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    values = dict(inputs)

    def value(name: str) -> Array:
        return values[name] if name in values else lowered.weights[name]

    for index, node in enumerate(graph.nodes):
        yield [_without_overflow(values[x]) if x in values else value(x) for x in node.inputs]
        # Lowering may have replaced the node by several.
        while not values.keys() >= set(node.outputs):
            step = next(steps)
            made = plain.evaluate_node(lowered, step, list(map(value, step.inputs)))
            values.update(zip(step.outputs, made, strict=True))
        values = {name: x for name, x in values.items() if last_reads.get(name, 0) > index}


def _without_overflow(array: Array) -> Array:
    """Replace NaN and positive infinity by 1. No standard says what a node makes of NaN."""
    if array.dtype.kind != "f" or array.max(initial=0) < np.inf:
        return array
    return np.asarray(np.nan_to_num(array, nan=1, posinf=1, neginf=-np.inf))
