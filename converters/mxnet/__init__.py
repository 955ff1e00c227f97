"""MXNet gets a symbol. It stays NCHW: oneDNN keeps its own blocked layout between operators."""

from mxnet import sym

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from . import dense, spatial, tensors  # noqa: F401 (they register their operators)
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = OPERATORS.lower(graph)
    names = {name: f"leaf{index}" for index, name in enumerate((*graph.inputs, *graph.weights))}
    leaves = {
        name: sym.var(handle, shape=graph.types[name].shape or (1,), dtype=graph.types[name].dtype)
        for name, handle in names.items()
    }
    outputs = OPERATORS.evaluate(graph, leaves)
    if graph.training:
        outputs = [
            sym.make_loss(output) if name == graph.loss else sym.stop_gradient(output)
            for name, output in zip(graph.outputs, outputs, strict=True)
        ]
    return Program(graph, sym.Group(outputs), names)
