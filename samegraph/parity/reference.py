"""Evaluates the canonical graph in float64, and makes of that the evidence for the gate."""

import gc
from dataclasses import replace

import numpy as np

from samegraph.contracts import Source
from samegraph.executable import Builder, Executable
from samegraph.graph.model import Arrays, Graph
from samegraph.parity.cut import cut_apart, original_name
from samegraph.parity.distance import norm, relative_error
from samegraph.parity.evidence import Case, Evidence
from samegraph.parity.findings import compare, failure
from samegraph.parity.noise import WIDEST_BOUND, node_bounds, program_bounds
from samegraph.parity.observation import GRADIENT, OUTPUT, Observation, observe
from samegraph.results import Parity

_SOURCE_BOUND = 1e-9
_LEAST_SIGNAL = 10  # another input must move the outputs by this many bounds
_MANY_PARAMETERS = 20_000_000


class _TidyBuilder(Builder):
    def build(self, graph: Graph, source: Source | None = None) -> Executable:
        # Earlier programs hang in reference cycles, each with a copy of the weights.
        if graph.parameter_count > _MANY_PARAMETERS:
            gc.collect()
        return super().build(graph, source)


def gather_evidence(
    builder: Builder,
    graph: Graph,
    source: Source | None,
    batches: tuple[Arrays, Arrays],
    device: str,
) -> Evidence:
    """`graph` is in the mode to check, without dropout. The second batch tests its power.

    `device` is the one that the backends will use.
    """
    inputs, rounding = batches[0], _TidyBuilder(**vars(builder))
    exact = replace(rounding, target=replace(builder.target, precision="fp64"))
    whole = exact.build(graph)
    expected, other_values = observe(whole, inputs), _outputs(whole, batches[1])
    del whole
    if not all(np.isfinite(array).all() for group in expected.values() for array in group.values()):
        return Evidence({}, _inconclusive("the reference's own results are not finite"))
    if source is not None:
        bounds = {kind: dict.fromkeys(group, _SOURCE_BOUND) for kind, group in expected.items()}
        findings = compare(graph, expected, observe(exact.build(graph, source), inputs), bounds)
        if departure := failure("source", findings):
            return Evidence({}, departure)
    expected = _rounded(expected)
    program = Case(graph, inputs, expected, program_bounds(rounding, graph, inputs, device))

    everything = replace(graph, outputs=tuple(node.output for node in graph.nodes))
    values = inputs | _outputs(exact.build(everything), inputs)
    cut, leaves = cut_apart(graph, values, builder.target.seed)
    del values
    expected = _rounded(observe(exact.build(cut), leaves))
    if cut.loss:
        del expected[OUTPUT][cut.loss]
    nodes = Case(cut, leaves, expected, node_bounds(rounding, cut, leaves, device))
    objection = _lack_of_signal(program, other_values) or _too_noisy(nodes) or _too_noisy(program)
    return Evidence({"nodes": nodes, "program": program}, objection)


def _outputs(executable: Executable, inputs: Arrays) -> Arrays:
    executable.restart()
    executable.feed(inputs)
    (executable.runner.forward if executable.graph.training else executable.runner.inference)()
    return executable.outputs()


def _rounded(observation: Observation) -> Observation:
    return {
        kind: {name: array.astype(np.float32) for name, array in group.items()}
        for kind, group in observation.items()
    }


def _lack_of_signal(program: Case, other_values: Arrays) -> Parity | None:
    for name, array in program.expected[OUTPUT].items():
        moved = relative_error(other_values[name], array)
        if name != program.graph.loss and moved < _LEAST_SIGNAL * program.bounds[OUTPUT][name]:
            return _inconclusive(f"{name} hardly depends on the input (it moves by {moved:.1e})")
    gradients = program.expected.get(GRADIENT)
    if gradients is not None and not any(map(norm, gradients.values())):
        return _inconclusive("every gradient is zero")
    return None


def _too_noisy(case: Case) -> Parity | None:
    for kind, group in case.bounds.items():
        for name, bound in group.items():
            if bound > WIDEST_BOUND:
                where = f"the {kind} of {original_name(name)}"
                return _inconclusive(f"rounding alone calls for a bound of {bound:.1e} on {where}")
    return None


def _inconclusive(detail: str) -> Parity:
    return Parity(verdict="inconclusive", part="power", detail=detail)
