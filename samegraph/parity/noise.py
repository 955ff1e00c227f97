"""How much rounding a check must forgive.

Noise is the distance between float32 runs whose values differ by a few roundings. Their distance
from float64 counts only for the whole program, and only so far: a fault in the framework that
makes them would otherwise widen its own bounds.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samegraph.executable import Builder
from samegraph.graph.flow import differentiable_inputs
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.parity.distance import HUGE, LEAST_BOUND, ROUNDOFF, WIDEST_BOUND
from samegraph.parity.evidence import Bounds, Case
from samegraph.parity.findings import errors_between
from samegraph.parity.observation import OUTPUT, observe
from samegraph.precisions import is_narrow, roundoff

_NOISE_MULTIPLE = 5
_NUDGE = 8 * ROUNDOFF
_NARROW_NUDGE, _NARROW_ROUNDINGS = 0.5, 8
_FLOAT64_SHARE = 2.0**-15
_PROGRAM_PAIRS = 3
_RETRY_SIZES = (1, 2, 4, 2, 4)  # times the usual nudge
_WINOGRAD_ERROR = 4e-3
_WIDEST_FOR_BIAS = 1e-3


def node_bounds(builder: Builder, case: Case, device: str, precision: str = "fp32") -> Bounds:
    """One bound per tensor: a node can be ill-conditioned, as batch norm is under a large mean."""
    cut, inputs = case.graph, case.inputs
    executable, random = builder.build(cut), np.random.default_rng([builder.target.seed, 4])
    # A comparison or a rounding that a nudge flips says nothing about noise.
    smooth = {
        name for node in cut.nodes if differentiable_inputs(cut, node) for name in node.inputs
    }
    leaves = inputs | {name: cut.weights[name] for name in cut.state if cut.training}
    size, least = _nudge_and_least_bound(precision)
    nudged = nudged_inputs({name: x for name, x in leaves.items() if name in smooth}, random, size)
    observed = observe(executable, inputs | nudged, cut.weights | nudged)
    del nudged
    noise = errors_between(observed, observe(executable, inputs), case.floors)
    noise[OUTPUT].pop(str(cut.loss), None)
    inexact = {name for node in _inexact(cut, device) for name in (node.output, *node.inputs[:2])}
    return {
        kind: {
            name: bound_for(max(error, _WINOGRAD_ERROR if name in inexact else 0), least)
            for name, error in group.items()
        }
        for kind, group in noise.items()
    }


def program_bounds(builder: Builder, case: Case, device: str, precision: str = "fp32") -> Bounds:
    """One bound per kind of tensor.

    A ReLU or a maximum that flips moves every gradient before it by orders of magnitude. Nudging
    both ways, and harder than rounding does, provokes the flips that a backend could meet.
    """
    graph, inputs = case.graph, case.inputs
    executable, random = builder.build(graph), np.random.default_rng([builder.target.seed, 3])
    plain, values = observe(executable, inputs), _changeable(inputs)
    size, least = _nudge_and_least_bound(precision)
    # Token ids cannot be nudged. In a narrow precision, weights stand for each layer's rounding.
    if graph.training or not values or is_narrow(precision):
        values |= {name: graph.weights[name] for name in graph.parameters}
    bounds = dict.fromkeys(plain, least)

    def widen(noise: Bounds, limit: float = np.inf) -> None:
        for kind, group in noise.items():
            largest = max((e for name, e in group.items() if graph.types[name].is_float), default=0)
            bounds[kind] = max(bounds[kind], min(bound_for(largest), limit))

    # A long sum, such as a softmax over a vocabulary, loses its small terms alike in every run.
    widen(errors_between(plain, case.expected, case.floors), limit=_WIDEST_FOR_BIAS)
    for nudged in nudged_both_ways(values, random, size):
        if not graph.training:
            executable.runner.restart({k: nudged[k] for k in nudged.keys() - inputs.keys()}, 0)
        observed = observe(executable, inputs | nudged, graph.weights | nudged)
        widen(errors_between(observed, plain, case.floors))
    if filters := {n.inputs[1]: graph.weights[n.inputs[1]] for n in _inexact(graph, device)}:
        off = {name: filters[name] + by for name, by in _nudges(filters, _WINOGRAD_ERROR, random)}
        observed = observe(builder.build(replace(graph, weights=graph.weights | off)), inputs)
        widen(errors_between(observed, plain, case.floors), limit=WIDEST_BOUND)
    return {kind: dict.fromkeys(group, bounds[kind]) for kind, group in plain.items()}


def _inexact(graph: Graph, device: str) -> list[Node]:
    """cuDNN's autotuner may give these to a Winograd algorithm that loses four digits."""
    window = {"kernel": (5, 5), "strides": (1, 1), "dilations": (1, 1)}
    convolutions = graph.nodes_of("Conv") if device == "cuda" else []
    return [node for node in convolutions if window.items() <= node.attributes.items()]


def float64_bounds(float32_bounds: Bounds) -> Bounds:
    """They follow the network's conditioning, and the least is far below one float32 rounding."""
    return {
        kind: {name: bound * _FLOAT64_SHARE for name, bound in group.items()}
        for kind, group in float32_bounds.items()
    }


def _nudge_and_least_bound(precision: str) -> tuple[float, float]:
    if is_narrow(precision):  # operands are rounded once, and sums are kept in float32
        return _NARROW_NUDGE * roundoff(precision), _NARROW_ROUNDINGS * roundoff(precision)
    return _NUDGE, LEAST_BOUND


def nudged_both_ways(
    values: Arrays, random: np.random.Generator, size: float = _NUDGE
) -> Iterator[Arrays]:
    for _ in range(_PROGRAM_PAIRS):
        nudges = dict(_nudges(values, size, random))
        for operation in (np.add, np.subtract):
            yield {name: np.asarray(operation(values[name], nudges[name])) for name in values}


def _retry_sizes(graph: Graph) -> tuple[int, ...]:
    """Batch norm's sums over a large batch are rounded by more than one nudge undoes."""
    return _RETRY_SIZES if graph.nodes_of("BatchNormalization") else _RETRY_SIZES[:1]


def retry_count(graph: Graph) -> int:
    return 2 * _PROGRAM_PAIRS * len(_retry_sizes(graph))


def retry_weights(graph: Graph, seed: int) -> Iterator[Arrays]:
    """For flipping a ReLU back."""
    parameters, random = (
        {x: graph.weights[x] for x in graph.parameters},
        np.random.default_rng([seed, 5]),
    )
    for times in _retry_sizes(graph):
        for nudged in nudged_both_ways(parameters, random, times * _NUDGE):
            yield graph.weights | nudged


def nudged_inputs(inputs: Arrays, random: np.random.Generator, size: float = _NUDGE) -> Arrays:
    nudges = _nudges(_changeable(inputs), size, random)
    return inputs | {name: np.asarray(inputs[name] + nudge) for name, nudge in nudges}


def _changeable(arrays: Arrays) -> Arrays:
    """Not the masks: their zeros and ones are exact, and their huge values would overflow."""

    def is_mask(array: Array) -> bool:
        low, high = array.min(), array.max()
        is_binary = high == 1 and low in (0, 1) and np.isin(array, (0, 1)).all()
        return bool(is_binary or not -HUGE < low <= high < HUGE)

    return {k: x for k, x in arrays.items() if x.dtype == np.float32 and x.size and not is_mask(x)}


def _nudges(
    values: Arrays, size: float, random: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Relative changes whose deviation is `size`. Uniform ones are much the quickest to draw."""
    for name, array in values.items():
        nudge = np.asarray(random.random(array.shape, np.float32))
        nudge -= 0.5
        nudge *= size * 12**0.5
        nudge *= array
        yield name, nudge


def bound_for(noise: float, least: float = LEAST_BOUND) -> float:
    return max(_NOISE_MULTIPLE * noise, least)
