"""ONNX Runtime infers from a user's own file, and else gets the graph written as ONNX again."""

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from . import dense, elementwise, norms, recurrent, spatial, tensors  # noqa: F401 (they register)
from .table import INFERENCE, TRAINING
from .writer import serialised

_INFERENCE_OPSET = 21
_TRAINING_OPSET = 17  # the gradient builder reads a reduction's axes as an attribute


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if graph.training:
        graph = TRAINING.lower(graph)
        # The gradient builder makes names by adding to these, so a user's own could clash.
        names = {name: f"t{index}" for index, name in enumerate(graph.types)}
        return Program(graph, serialised(graph, TRAINING, _TRAINING_OPSET, names), names)
    if source and source.file:
        return Program(graph, source.file, {})
    graph = INFERENCE.lower(graph)
    names = {name: name for name in graph.types}
    return Program(graph, serialised(graph, INFERENCE, _INFERENCE_OPSET, names), names)
