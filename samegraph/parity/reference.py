"""Evaluates the canonical graph in float64, and learns how much rounding it must forgive."""

import gc
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samegraph.contracts import Source
from samegraph.executable import Builder, Executable
from samegraph.graph.model import Arrays, Graph
from samegraph.parity.cut import cut_apart
from samegraph.parity.distance import LEAST_BOUND, ROUNDOFF, norm, relative_error
from samegraph.parity.evidence import Bounds, Case, Evidence
from samegraph.parity.findings import compare, errors_between, failure
from samegraph.parity.observation import GRADIENT, OUTPUT, Observation, observe
from samegraph.results import Parity

_SOURCE_BOUND = 1e-9
_NOISE_MULTIPLE = 5
_PERTURBATION = 8 * ROUNDOFF
_PERTURBED_PAIRS = 3
_LEAST_SIGNAL = 10  # another input must move the outputs by this many bounds
_MANY_PARAMETERS = 20_000_000
_WIDEST_BOUND = 0.5  # at 1, a gradient of zeros would pass


def gather_evidence(
    builder: Builder, graph: Graph, source: Source | None, batches: tuple[Arrays, Arrays]
) -> Evidence:
    """`graph` is in the mode to check, without dropout. The second batch tests its power."""
    inputs = batches[0]
    exact = replace(builder, target=replace(builder.target, precision="fp64"))
    expected = observe(_build(exact, graph), inputs)
    if not all(np.isfinite(array).all() for group in expected.values() for array in group.values()):
        return Evidence({}, _inconclusive("the reference's own results are not finite"))
    if source is not None:
        from_source = observe(_build(exact, graph, source), inputs)
        bounds = {kind: dict.fromkeys(group, _SOURCE_BOUND) for kind, group in expected.items()}
        if departure := failure("source", compare(graph, expected, from_source, bounds)):
            return Evidence({}, departure)
        del from_source
    program = Case(
        graph, inputs, _rounded(expected), _noise_bounds(builder, graph, inputs, expected)
    )
    del expected
    values, other_values = _activations(exact, graph, batches)
    nodes = _nodes_case(exact, builder, graph, inputs | values)
    return Evidence({"nodes": nodes, "program": program}, _lack_of_power(program, other_values))


def _build(builder: Builder, graph: Graph, source: Source | None = None) -> Executable:
    # Earlier programs hang in reference cycles, each with a copy of the weights.
    if graph.parameter_count > _MANY_PARAMETERS:
        gc.collect()
    return builder.build(graph, source)


def _activations(exact: Builder, graph: Graph, batches: tuple[Arrays, Arrays]) -> Iterator[Arrays]:
    everything = _build(exact, replace(graph, outputs=tuple(node.output for node in graph.nodes)))
    for inputs in batches:
        everything.feed(inputs)
        (everything.runner.forward if graph.training else everything.runner.inference)()
        yield everything.outputs()


def _nodes_case(exact: Builder, rounding: Builder, graph: Graph, values: Arrays) -> Case:
    cut, inputs = cut_apart(graph, values, rounding.target.seed)
    expected = observe(_build(exact, cut), inputs)
    if cut.loss:
        del expected[OUTPUT][cut.loss]
    # A node can be ill-conditioned, such as a batch norm whose mean dwarfs its deviation.
    noise = errors_between(cut, observe(_build(rounding, cut), inputs), expected)
    bounds = {
        kind: {name: _bound(error) for name, error in group.items()}
        for kind, group in noise.items()
    }
    return Case(cut, inputs, _rounded(expected), bounds)


def _noise_bounds(builder: Builder, graph: Graph, inputs: Arrays, expected: Observation) -> Bounds:
    """One bound per kind of tensor, from float32 runs that are nudged by a few roundings.

    A ReLU or a maximum that flips moves every gradient before it by orders of magnitude. Nudging
    both ways, and harder than rounding does, provokes the flips that a backend could meet.
    """
    worst = dict.fromkeys(expected, 0.0)
    executable = _build(builder, graph)
    for nudged in _nudged(graph, inputs, builder.target.seed):
        observed = observe(executable, inputs | nudged, graph.weights | nudged)
        for kind, group in errors_between(graph, observed, expected).items():
            worst[kind] = max([worst[kind], *group.values()])
    return {kind: dict.fromkeys(group, _bound(worst[kind])) for kind, group in expected.items()}


def _nudged(graph: Graph, inputs: Arrays, seed: int) -> Iterator[Arrays]:
    random = np.random.default_rng([seed, 3])
    values = {name: array for name, array in inputs.items() if graph.types[name].is_float}
    if graph.training:
        values |= {name: graph.weights[name] for name in graph.parameters}
    for _ in range(_PERTURBED_PAIRS):
        nudges = {
            name: array
            * (np.float32(_PERTURBATION) * random.standard_normal(array.shape, np.float32))
            for name, array in values.items()
        }
        yield {name: array + nudges[name] for name, array in values.items()}
        yield {name: array - nudges[name] for name, array in values.items()}


def _bound(noise: float) -> float:
    return max(_NOISE_MULTIPLE * noise, LEAST_BOUND)


def _rounded(observation: Observation) -> Observation:
    return {
        kind: {name: array.astype(np.float32) for name, array in group.items()}
        for kind, group in observation.items()
    }


def _lack_of_power(program: Case, other_values: Arrays) -> Parity | None:
    for name, array in program.expected[OUTPUT].items():
        moved = relative_error(other_values[name], array)
        if name != program.graph.loss and moved < _LEAST_SIGNAL * program.bounds[OUTPUT][name]:
            return _inconclusive(f"{name} hardly depends on the input (it moves by {moved:.1e})")
    gradients = program.expected.get(GRADIENT)
    if gradients is not None and not any(map(norm, gradients.values())):
        return _inconclusive("every gradient is zero")
    for kind, group in program.bounds.items():
        if (widest := max(group.values(), default=0)) > _WIDEST_BOUND:
            return _inconclusive(
                f"rounding noise alone calls for a bound of {widest:.1e} on a {kind}"
            )
    return None


def _inconclusive(detail: str) -> Parity:
    return Parity(verdict="inconclusive", part="power", detail=detail)
