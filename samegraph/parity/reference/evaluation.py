"""Evaluates the canonical graph in float64, as the reference that backends are compared with.

Results are returned as *cases*: a graph, its inputs, the expected results and their error bounds.
A *source* is the PyTorch module or ONNX file that the graph came from.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.backends.contracts import Program, Source
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.precisions import is_narrow
from samegraph.enums import Precision
from samegraph.graph.model import LARGE_WEIGHTS, Array, Arrays, Graph, Node
from samegraph.graph.passes.precision import widened
from samegraph.graph.store import release_pages
from samegraph.parity.distance import gradient_floors, norm, statistic_floors
from samegraph.parity.isolation import isolated_nodes
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC, observe, outputs_of
from samegraph.parity.overflow import exceeds, overflow_text
from samegraph.parity.reference.conditioning import conditioned_weights
from samegraph.parity.reference.node_by_node import NodeByNodeRunner, operands_by_node
from samegraph.parity.reference.noise import float64_bounds, with_node_bounds, with_program_bounds
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.plugins import load_plugin

_MANY_WEIGHTS = 10_000_000
_WithBounds = Callable[[ProgramBuilder, Case, str, Precision], Case]
"""Sets a case's bounds, given the float32 builder, the case, the device and the precision."""


class ReferenceBuilder(ProgramBuilder):
    """Builds the reference's programs from the graph as it is, without any graph passes."""

    def _for_low_precision(self, graph: Graph) -> Graph:
        return graph

    def _with_shared_passes(self, graph: Graph) -> Graph:
        return graph

    def build(self, graph: Graph, source: Source | None = None) -> Executable:
        runs_the_graph = not (graph.unsupported_reason or (source and source.module))
        if runs_the_graph and graph.weight_count >= LARGE_WEIGHTS and not graph.training:
            return Executable(graph, NodeByNodeRunner(Program(graph, None, {}), self.target))
        # Collect garbage before building a large model. Circular references keep earlier programs
        # alive, each with a copy of the weights.
        if graph.weight_count > _MANY_WEIGHTS:
            gc.collect()
        return super().build(graph, source)


class Reference:
    """Makes test cases: a graph's float64 results, with bounds that allow for its rounding error.

    `float64_builder` computes the expected values, and `float32_builder` measures rounding error.
    """

    def __init__(self, builder: ProgramBuilder, device: str) -> None:
        """`device` is where the backends will run, which can affect the bounds."""
        self.float32_builder = ReferenceBuilder(**vars(builder))
        in_float64 = replace(builder.target, precision=Precision.FP64)
        self.float64_builder = replace(self.float32_builder, target=in_float64)
        self.seed, self.device = builder.target.seed, device

    def conditioned(self, graph: Graph, batches: Sequence[Arrays]) -> Graph:
        """Shift a training graph's biases so that rounding flips few ReLUs (`conditioning.py`)."""
        if not graph.training or graph.unsupported_reason:
            return graph
        plain = load_plugin("converters.pytorch.plain")
        evaluated = graph
        # With several replicas, work in float64, so that every host computes the very same biases.
        if len(batches) > 1:
            evaluated = widened(graph)
            batches = [{k: _as_type(x, "float64") for k, x in each.items()} for each in batches]
        weights = conditioned_weights(plain.lowered(evaluated), batches, plain.evaluate_node)
        shifted = {
            name: _as_type(weights[name], graph.types[name].dtype)
            for name in graph.parameters
            if weights[name] is not evaluated.weights[name]
        }
        return replace(graph, weights=graph.weights | shifted)

    def program(self, graph: Graph, inputs: Arrays, source: Source | None = None) -> Case:
        """Make the case of a connected graph, with its results still in float64.

        The source's PyTorch module is run instead of the graph only if the model has no canonical
        form.
        """
        if source and not graph.unsupported_reason:
            source = Source(file=source.file)
        case = self.exact_case(graph, inputs, source)
        return with_program_bounds(self.float32_builder, case, self.device)

    def values(self, graph: Graph, inputs: Arrays, in_float64: bool = False) -> Arrays:
        """Run the graph, and return its inputs and every tensor that its nodes compute."""
        tensors = tuple(name for node in graph.nodes for name in node.outputs)
        builder = self.float64_builder if in_float64 else self.float32_builder
        return inputs | outputs_of(builder.build(replace(graph, outputs=tensors)), inputs)

    def first_overflow(self, case: Case, precision: Precision) -> tuple[Node, str] | None:
        """Find the first node whose inputs fit in the precision's range but whose output does not.

        Returns the node, and a message that says by how much it overflows.
        """
        graph = case.graph
        values = graph.weights | self.values(graph, case.inputs, in_float64=True)
        for node in graph.nodes:
            beyond = [name for name in node.outputs if exceeds(values[name], precision)]
            if beyond and not any(exceeds(values[name], precision) for name in node.inputs):
                return node, overflow_text(beyond[0], values[beyond[0]], precision)
        return None

    def add_program(self, data: ReferenceData, part: str, case: Case) -> Path:
        """Store a connected graph's case for that part of the gate, and return its path."""
        return self._add(data, part, case, with_program_bounds)

    def add_nodes(self, data: ReferenceData, graph: Graph, inputs: Arrays) -> None:
        """Store the cases that check each node alone, on the values it gets from these inputs."""
        for isolated, leaves in isolated_nodes(graph, operands_by_node(graph, inputs), self.seed):
            case = _for_storage(self.exact_case(isolated, leaves), data.precision)
            # Do not compare the artificial loss, which exists only to produce the gradients.
            case.expected[OUTPUT].pop(str(isolated.loss), None)
            case = with_node_bounds(self.float32_builder, case, self.device)
            self._add(data, "nodes", case, with_node_bounds)
            release_pages(isolated.weights.values())

    def _add(self, data: ReferenceData, part: str, case: Case, with_bounds: _WithBounds) -> Path:
        """Store a case that has fp32 bounds, adding the bounds for the precision of `data`."""
        case = _for_storage(case, data.precision)
        bounds = None
        if is_narrow(data.precision):
            bounds = with_bounds(self.float32_builder, case, self.device, data.precision).bounds
        elif data.precision == Precision.FP64:
            bounds = float64_bounds(case.bounds)
        return data.add(part, case, bounds)

    def exact_case(self, graph: Graph, inputs: Arrays, source: Source | None = None) -> Case:
        """Run the graph in float64, and return a case that has no bounds yet."""
        expected = observe(self.float64_builder.build(graph, source), inputs)
        floors = gradient_floors(graph, expected.get(GRADIENT, {}))
        floors |= statistic_floors(graph, expected.get(STATISTIC, {}))
        return Case(graph, inputs, expected, {}, floors, source=source)


def is_comparable(case: Case) -> bool:
    """Whether a case's results are finite. Only its outputs may hold infinities, as masks do."""
    for kind, group in case.expected.items():
        for name, array in group.items():
            is_finite = np.isfinite(array)
            may_be_masked = kind == OUTPUT and name != case.graph.loss and is_finite.any()
            if not is_finite.all() and (np.isnan(array).any() or not may_be_masked):
                return False
    return True


def has_gradients(case: Case) -> bool:
    """Whether any expected gradient is other than zero."""
    return any(map(norm, case.expected[GRADIENT].values()))


def _as_type(array: Array, dtype: str) -> Array:
    return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array


def _for_storage(case: Case, precision: Precision) -> Case:
    """Round the expected results to float32. Only float64 backends need all their digits."""
    if precision == Precision.FP64:
        return case
    with np.errstate(over="ignore"):
        expected = {
            kind: {name: _as_type(array, "float32") for name, array in group.items()}
            for kind, group in case.expected.items()
        }
    return replace(case, expected=expected)
