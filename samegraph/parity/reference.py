"""Evaluates the canonical graph in float64, and makes of that the evidence for the gate."""

import gc
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samegraph.contracts import Source
from samegraph.executable import Builder, Executable
from samegraph.graph.model import Arrays, Graph
from samegraph.parity.cut import cuts, original_name
from samegraph.parity.distance import (
    WIDEST_BOUND,
    gradient_floors,
    norm,
    relative_error,
    statistic_floors,
)
from samegraph.parity.evidence import Bounds, Case, Evidence
from samegraph.parity.noise import float64_bounds, node_bounds, program_bounds
from samegraph.parity.observation import (
    GRADIENT,
    OUTPUT,
    observe,
    outputs_of,
)
from samegraph.precisions import is_narrow
from samegraph.results import Parity

_LEAST_SIGNAL = 10  # another input must move the outputs by this many bounds
_MANY_PARAMETERS = 10_000_000
_NOT_FINITE = "the reference's own results are not finite on these inputs"


class ReferenceBuilder(Builder):
    """Runs a graph just as it is."""

    def _prepared(self, graph: Graph) -> Graph:
        return graph

    def build(self, graph: Graph, source: Source | None = None) -> Executable:
        # Earlier programs hang in reference cycles, each with a copy of the weights.
        if graph.parameter_count > _MANY_PARAMETERS:
            gc.collect()
        return super().build(graph, source)


class Reference:
    def __init__(self, builder: Builder, device: str) -> None:
        """`device` is the one that the backends will use."""
        self.rounding = ReferenceBuilder(**vars(builder))
        self.exact = replace(self.rounding, target=replace(builder.target, precision="fp64"))
        self._device = device

    def program(self, graph: Graph, inputs: Arrays) -> Case:
        """With its results still in float64."""
        case = self._exactly(graph, inputs)
        return replace(case, bounds=program_bounds(self.rounding, case, self._device))

    def gather(
        self,
        graph: Graph,
        batches: tuple[Arrays, Arrays],
        witness: Callable[[Case | None], Parity | None],
        evidence: Evidence,
    ) -> Parity | None:
        """Fill `evidence`, and return what stands in the way of any pass.

        `graph` is in the mode to check, without dropout. The second batch tests its power.
        `witness` holds the reference itself to the model's source.
        """
        inputs, weakness = batches[0], None
        # Without parameters nothing trains, but each node still has its inputs' gradients.
        program = self.program(graph, inputs) if graph.parameters or not graph.training else None
        if program and not _is_finite(program):
            return _inconclusive(_NOT_FINITE)
        if departure := witness(program):
            return (program and _too_noisy(program.bounds)) or departure
        program = program and self._add_program(program, evidence)
        tensors = tuple(name for node in graph.nodes for name in node.outputs)
        everything = self.rounding.build(replace(graph, outputs=tensors))
        if program:
            other = outputs_of(everything, batches[1])
            weakness = _lack_of_signal(program, other) or _too_noisy(program.bounds)
            del other
        values = inputs | outputs_of(everything, inputs)
        del everything, program
        for index, (cut, leaves) in enumerate(cuts(graph, values, self.rounding.target.seed)):
            nodes = _as_kept(self._exactly(cut, leaves), evidence)
            nodes.expected[OUTPUT].pop(str(cut.loss), None)
            nodes = replace(nodes, bounds=node_bounds(self.rounding, nodes, self._device))
            evidence.add_nodes(index, nodes, self._other_bounds(node_bounds, nodes, evidence))
            weakness = weakness or _too_noisy(nodes.bounds)
        return weakness

    def gather_for_replica(self, graph: Graph, inputs: Arrays, evidence: Evidence) -> Parity | None:
        if not _is_finite(program := self.program(graph, inputs)):
            return _inconclusive(_NOT_FINITE)
        return _too_noisy(self._add_program(program, evidence).bounds)

    def _add_program(self, program: Case, evidence: Evidence) -> Case:
        program = _as_kept(program, evidence)
        evidence.add_program(program, self._other_bounds(program_bounds, program, evidence))
        return program

    def _other_bounds(
        self, measure: Callable[[Builder, Case, str, str], Bounds], case: Case, evidence: Evidence
    ) -> Bounds | None:
        if is_narrow(evidence.precision):
            return measure(self.rounding, case, self._device, evidence.precision)
        return float64_bounds(case.bounds) if evidence.precision == "fp64" else None

    def _exactly(self, graph: Graph, inputs: Arrays) -> Case:
        expected = observe(self.exact.build(graph), inputs)
        floors = gradient_floors(graph, expected.get(GRADIENT, {})) | statistic_floors(graph)
        return Case(graph, inputs, expected, {}, floors)


def _is_finite(case: Case) -> bool:
    return all(np.isfinite(x).all() for group in case.expected.values() for x in group.values())


def _as_kept(case: Case, evidence: Evidence) -> Case:
    """Only float64 backends need all its digits."""
    if evidence.precision == "fp64":
        return case
    with np.errstate(over="ignore"):
        expected = {
            kind: {k: x.astype(np.float32) if x.dtype.kind == "f" else x for k, x in group.items()}
            for kind, group in case.expected.items()
        }
    return replace(case, expected=expected)


def _lack_of_signal(program: Case, other: Arrays) -> Parity | None:
    expected, bounds = program.expected[OUTPUT], program.bounds[OUTPUT]
    moved = {
        name: relative_error(other[name], expected[name]) for name in program.graph.model_outputs
    }
    if all(error < _LEAST_SIGNAL * bounds[name] for name, error in moved.items()):
        name = max(moved, key=moved.__getitem__)
        return _inconclusive(f"{name} hardly depends on the input (it moves by {moved[name]:.1e})")
    gradients = program.expected.get(GRADIENT)
    if gradients is not None and not any(map(norm, gradients.values())):
        return _inconclusive("every gradient is zero")
    return None


def _too_noisy(bounds: Bounds) -> Parity | None:
    for kind, group in bounds.items():
        for name, bound in group.items():
            if bound > WIDEST_BOUND:
                where = f"the {kind} of {original_name(name)}"
                return _inconclusive(f"rounding alone calls for a bound of {bound:.1e} on {where}")
    return None


def _inconclusive(detail: str) -> Parity:
    return Parity(verdict="inconclusive", part="power", detail=detail)
