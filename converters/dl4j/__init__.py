"""Deeplearning4j gets a ComputationGraph of its own layers, built through JPype."""

from dataclasses import dataclass
from typing import Any

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph
from samegraph.graph.shapes import Shape

from ..retired import lowered, noting_spent_inputs
from . import arithmetic, spatial  # noqa: F401
from .table import OPERATORS
from .vertices import Net, Vertex, stored


@dataclass(frozen=True)
class Built:
    configuration: Any
    inputs: dict[str | None, Shape]
    outputs: list[tuple[str, Shape]]
    seeds: list[tuple[Shape, float]]
    """The gradient at each of the configuration's outputs, in training."""


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = lowered(graph, target, OPERATORS, "Deeplearning4j")
    net = Net(graph)
    leaves = {x: Vertex(net, graph.types[x].shape, leaf=x) for x in (*graph.inputs, *graph.weights)}
    made = OPERATORS.evaluate(graph, leaves, scope=noting_spent_inputs(graph, net))
    # Each gets a vertex that nothing reads: the gradient given at an output replaces any other.
    outputs = [vertex.reshape(vertex.shape) for vertex in made]
    seeds = [
        (stored(x.shape), float(name == graph.loss))
        for name, x in zip(graph.outputs, outputs, strict=True)
    ]
    named = [(net.name_of(vertex), stored(vertex.shape)) for vertex in outputs]
    built = Built(net.configuration(outputs), net.inputs, named, seeds)
    return Program(graph, built, net.parameters)
