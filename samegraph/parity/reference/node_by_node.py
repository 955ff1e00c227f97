"""Evaluates a graph node by node, and holds only the tensors that later nodes read."""

from collections.abc import Iterator, Mapping

import numpy as np

from samegraph.backends.contracts import Runner
from samegraph.enums import Precision
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.graph.passes.precision import widened
from samegraph.graph.store import release_pages
from samegraph.parity.distance import relative_error
from samegraph.plugins import load_plugin

# Beyond this difference between float32 and float64, no bound on later tensors would be useful.
_LARGEST_ROUNDING_ERROR = 1e-3


class _Evaluation:
    """One run of a graph. Call `run` on each of its nodes, in order."""

    def __init__(self, graph: Graph, inputs: Arrays) -> None:
        self._plain = load_plugin("converters.pytorch.plain")
        self._lowered = self._plain.lowered(graph)
        self._steps = iter(self._lowered.nodes)
        self._last_readers = _last_readers(graph)
        self.values = dict(inputs)

    def value(self, name: str) -> Array:
        return self.values[name] if name in self.values else self._lowered.weights[name]

    def run(self, node: Node) -> None:
        """Add the node's outputs to `values`, and drop the operands that no later node reads."""
        made: Arrays = {}
        # Lowering may have replaced the node by several.
        while not made.keys() >= set(node.outputs):
            step = next(self._steps)
            operands = [made[name] if name in made else self.value(name) for name in step.inputs]
            results = self._plain.evaluate_node(self._lowered, step, operands)
            made.update(zip(step.outputs, results, strict=True))
        self.values |= {name: made[name] for name in node.outputs}
        for name in node.inputs:
            if self._last_readers[name] is node:
                self.values.pop(name, None)


def operands_by_node(graph: Graph, inputs: Arrays) -> Iterator[list[Array]]:
    """Yield the values of each node's inputs, in the order of the nodes."""
    evaluation = _Evaluation(graph, inputs)
    for node in graph.nodes:
        # A cast of an infinity to an integer is undefined. T5 makes one, and then discards it.
        is_cast_to_integer = node.op == "Cast" and "int" in node.attributes["dtype"]
        if is_cast_to_integer and (name := node.inputs[0]) in evaluation.values:
            evaluation.values[name] = np.nan_to_num(evaluation.values[name], posinf=0, neginf=0)
        yield [
            graph.weights[name] if name in graph.weights else _finite(evaluation.value(name))
            for name in node.inputs
        ]
        evaluation.run(node)
        release_pages(graph.weights.get(name) for name in node.inputs)


def evaluate_node_by_node(
    graph: Graph,
    inputs: Arrays,
    in_float64: bool = False,
    changed: Mapping[str, Array] | None = None,
) -> Arrays:
    """Compute a graph's outputs, with only one node's weights in memory at a time.

    `changed` has other values for some of the inputs and weights.
    """
    changed = changed or {}
    last_readers = _last_readers(graph)
    values = {name: changed.get(name, x) for name, x in inputs.items()}
    if in_float64:
        values = {name: _as_float64(x) for name, x in values.items()}
    for node in graph.nodes:
        stored = {name: graph.weights[name] for name in node.inputs if name in graph.weights}
        weights = {name: changed.get(name, x) for name, x in stored.items()}
        operands = {name: values[name] for name in node.inputs if name not in stored}
        types = {name: graph.types[name] for name in (*node.inputs, *node.outputs)}
        alone = Graph((node,), types, tuple(operands), node.outputs, weights)
        alone = widened(alone) if in_float64 else alone
        evaluation = _Evaluation(alone, operands)
        evaluation.run(alone.nodes[0])
        values |= {name: evaluation.values[name] for name in node.outputs}
        for name in operands.keys() - graph.outputs:
            if last_readers[name] is node:
                del values[name]
        release_pages(stored.values())
    return {name: values[name] for name in graph.outputs}


class NodeByNodeRunner(Runner):
    """Infers by `evaluate_node_by_node`, for a graph whose weights are too large to copy."""

    def feed(self, inputs: Arrays) -> None:
        self._inputs = inputs

    def inference(self) -> None:
        self._outputs = self.outputs_with({})

    def outputs_with(self, changed: Mapping[str, Array]) -> Arrays:
        """Run the graph with other values for some of its inputs and weights."""
        in_float64 = self.target.precision == Precision.FP64
        return evaluate_node_by_node(self.graph, self._inputs, in_float64, changed)

    def synchronize(self) -> None:
        """Do nothing: `inference` has finished when it returns."""

    def outputs(self) -> Arrays:
        return dict(self._outputs)


def _last_readers(graph: Graph) -> dict[str, Node]:
    return {name: node for node in graph.nodes for name in node.inputs}


def _finite(array: Array) -> Array:
    """Replace NaN and positive infinity by 1. No standard says what a node makes of NaN."""
    if array.dtype.kind != "f" or array.max(initial=0) < np.inf:
        return array
    return np.asarray(np.nan_to_num(array, nan=1, posinf=1, neginf=-np.inf))


def ill_conditioned_nodes(graph: Graph, inputs: Arrays) -> set[str]:
    """The names of the nodes at which rounding errors become large, such as a phase's arctangent.

    It runs the graph in float32 and in float64. After such a node, both go on from the same values.
    """
    single = _Evaluation(graph, inputs)
    double = _Evaluation(widened(graph), {name: _as_float64(x) for name, x in inputs.items()})
    found = set()
    for node in graph.nodes:
        single.run(node)
        double.run(node)
        for name in node.outputs:
            allowed = _LARGEST_ROUNDING_ERROR if graph.types[name].is_float else 0
            error = relative_error(single.values[name], double.values[name])
            # Among the many values that TopK orders, another engine's rounding may swap two.
            if error > allowed or node.op == "TopK":
                found.add(node.name)
                double.values[name] = _as_float64(single.values[name])
    return found


def _as_float64(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array
