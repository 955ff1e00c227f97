"""How much rounding a check must forgive.

Noise is the distance between float32 runs whose values differ by a few roundings. Their distance
from float64 would not do: a fault in the framework that makes them would widen its own bounds.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samegraph.executable import Builder
from samegraph.graph.model import Arrays, Graph, Node
from samegraph.parity.distance import LEAST_BOUND, ROUNDOFF
from samegraph.parity.evidence import Bounds
from samegraph.parity.findings import errors_between
from samegraph.parity.observation import OUTPUT, observe

WIDEST_BOUND = 0.5
"""Beyond it a check has no power: at 1, a gradient of zeros would pass."""
_NOISE_MULTIPLE = 5
_NUDGE = 8 * ROUNDOFF
_PROGRAM_PAIRS = 3
_WINOGRAD_ERROR = 4e-3


def node_bounds(builder: Builder, cut: Graph, inputs: Arrays, device: str) -> Bounds:
    """One bound per tensor: a node can be ill-conditioned, as batch norm is under a large mean."""
    executable, random = builder.build(cut), np.random.default_rng([builder.target.seed, 4])
    values = _changeable(cut, inputs, cut.state)
    nudged = {name: values[name] + nudge for name, nudge in _nudges(values, _NUDGE, random)}
    observed = observe(executable, inputs | nudged, cut.weights | nudged)
    del nudged
    noise = errors_between(cut, observed, observe(executable, inputs))
    if cut.loss:
        del noise[OUTPUT][cut.loss]
    inexact = {name for node in _inexact(cut, device) for name in (node.output, *node.inputs[:2])}
    return {
        kind: {
            name: _bound(max(error, _WINOGRAD_ERROR if name in inexact else 0))
            for name, error in group.items()
        }
        for kind, group in noise.items()
    }


def program_bounds(builder: Builder, graph: Graph, inputs: Arrays, device: str) -> Bounds:
    """One bound per kind of tensor.

    A ReLU or a maximum that flips moves every gradient before it by orders of magnitude. Nudging
    both ways, and harder than rounding does, provokes the flips that a backend could meet.
    """
    executable, random = builder.build(graph), np.random.default_rng([builder.target.seed, 3])
    plain, values = observe(executable, inputs), _changeable(graph, inputs, graph.parameters)
    bounds = dict.fromkeys(plain, LEAST_BOUND)

    def widen(noise: Bounds, limit: float = np.inf) -> None:
        for kind, group in noise.items():
            bounds[kind] = max(bounds[kind], min(_bound(max(group.values(), default=0)), limit))

    for _ in range(_PROGRAM_PAIRS):
        nudges = dict(_nudges(values, _NUDGE, random))
        for operation in (np.add, np.subtract):
            nudged = {name: operation(values[name], nudges[name]) for name in values}
            observed = observe(executable, inputs | nudged, graph.weights | nudged)
            widen(errors_between(graph, observed, plain))
    if filters := {n.inputs[1]: graph.weights[n.inputs[1]] for n in _inexact(graph, device)}:
        off = {name: filters[name] + by for name, by in _nudges(filters, _WINOGRAD_ERROR, random)}
        observed = observe(builder.build(replace(graph, weights=graph.weights | off)), inputs)
        widen(errors_between(graph, observed, plain), limit=WIDEST_BOUND)
    return {kind: dict.fromkeys(group, bounds[kind]) for kind, group in plain.items()}


def _inexact(graph: Graph, device: str) -> list[Node]:
    """cuDNN's autotuner may give these to a Winograd algorithm that loses four digits."""
    window = {"kernel": (5, 5), "strides": (1, 1), "dilations": (1, 1)}
    convolutions = graph.nodes_of("Conv") if device == "cuda" else []
    return [node for node in convolutions if window.items() <= node.attributes.items()]


def _changeable(graph: Graph, inputs: Arrays, weights: tuple[str, ...]) -> Arrays:
    values = {name: array for name, array in inputs.items() if graph.types[name].is_float}
    return values | {name: graph.weights[name] for name in weights if graph.training}


def _nudges(
    values: Arrays, size: float, random: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Relative changes whose deviation is `size`. Uniform ones are much the quickest to draw."""
    for name, array in values.items():
        nudge = random.random(array.shape, np.float32)
        nudge -= 0.5
        nudge *= size * 12**0.5
        nudge *= array
        yield name, nudge


def _bound(noise: float) -> float:
    return max(_NOISE_MULTIPLE * noise, LEAST_BOUND)
