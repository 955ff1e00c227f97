"""CNTK gets a list of calls to its functions, which is written here, outside its old Python."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from ..retired import is_trained, lowered
from . import arithmetic, spatial, tensors  # noqa: F401
from .calls import Calls, Tensor
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = lowered(graph, target, OPERATORS, "CNTK")
    calls = Calls()
    read = {name for node in graph.nodes for name in node.inputs}.union(graph.outputs)
    leaves = {x: _leaf(calls, graph, x) for x in (*graph.inputs, *graph.weights) if x in read}
    outputs = [x.whole().apply("alias").call for x in OPERATORS.evaluate(graph, leaves)]
    loss = graph.outputs.index(graph.loss) if graph.loss else None
    native = {"calls": calls.made, "outputs": outputs, "loss": loss}
    return Program(graph, native, {name: leaf.call for name, leaf in leaves.items()})


def _leaf(calls: Calls, graph: Graph, name: str) -> Tensor:
    shape = graph.types[name].shape
    if is_trained(graph, name):
        return Tensor(calls, calls.add("parameter", shape, 0.0), shape)
    if name in graph.weights:
        return Tensor(calls, calls.add("constant", 0.0, shape), shape)
    return Tensor(calls, calls.add("input_variable", shape, dynamic_axes=[]), shape)
