"""ONNX Runtime infers from a user's own file, and else gets the graph written as ONNX again."""

from dataclasses import replace

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph, Node
from samegraph.graph.sketch import Sketch

from . import dense, elementwise, norms, recurrent, spatial, tensors  # noqa: F401 (they register)
from .table import INFERENCE, TRAINING
from .writer import serialised

_INFERENCE_OPSET = 21
_TRAINING_OPSET = 17  # the gradient builder reads a reduction's axes as an attribute
_NEVER_IN_PLACE = ("Conv", "Gemm", "MatMul")


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if graph.training:
        return _for_training(TRAINING.lower(graph))
    if source and source.file:
        return Program(graph, source.file, {})
    graph = INFERENCE.lower(graph)
    names = {name: name for name in graph.types}
    return Program(graph, serialised(graph, INFERENCE, _INFERENCE_OPSET, names), names)


def _for_training(graph: Graph) -> Program:
    written = _with_own_outputs(graph)
    # The gradient builder makes names by adding to these, so a user's own could clash.
    names = {name: f"t{index}" for index, name in enumerate(written.types)}
    return Program(graph, serialised(written, TRAINING, _TRAINING_OPSET, names), names)


def _with_own_outputs(graph: Graph) -> Graph:
    """Copies the outputs that nodes read too, which the runtime may leave in memory it frees."""
    at_risk = {name for node in graph.nodes for name in node.inputs}
    at_risk -= {node.output for node in graph.nodes if node.op in _NEVER_IN_PLACE}
    fresh_name = Sketch(graph.types).fresh_name
    copies = {name: fresh_name(name) for name in graph.outputs if name in at_risk}
    nodes = (
        Node(copy, "Reshape", (name,), copy, {"shape": graph.types[name].shape})
        for name, copy in copies.items()
    )
    return replace(
        graph,
        nodes=(*graph.nodes, *nodes),
        types=graph.types | {copy: graph.types[name] for name, copy in copies.items()},
        outputs=tuple(copies.get(name, name) for name in graph.outputs),
    )
