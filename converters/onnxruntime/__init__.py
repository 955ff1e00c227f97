"""ONNX Runtime infers from a user's own file, and else gets the graph written as ONNX again."""

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from . import dense, elementwise, norms, recurrent, spatial, tensors  # noqa: F401 (they register)
from .guards import with_own_outputs, without_constant_outputs, without_stray_gradients
from .precision import check_precision, lacking, with_casts
from .table import INFERENCE, TRAINING
from .writer import serialised

_INFERENCE_OPSET = 21
_BFLOAT16_OPSET = 22  # the first whose convolutions take it
_TRAINING_OPSET = 17  # the gradient builder reads a reduction's axes as an attribute


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    check_precision(graph, target)
    if graph.training:
        return _for_training(TRAINING.lower(graph, lacking(graph, target)), target.precision)
    if source and source.file:
        return Program(graph, source.file, {})
    graph = with_casts(INFERENCE.lower(graph, lacking(graph, target)), target.precision)
    names = {name: name for name in graph.types}
    opset = _BFLOAT16_OPSET if target.precision == "bf16" else _INFERENCE_OPSET
    return Program(graph, serialised(graph, INFERENCE, opset, names), names)


def _for_training(graph: Graph, precision: str) -> Program:
    guarded = without_constant_outputs(without_stray_gradients(graph))
    written = with_own_outputs(with_casts(guarded, precision))
    # The gradient builder makes names by adding to these, so a user's own could clash.
    names = {name: f"t{index}" for index, name in enumerate(written.types)}
    return Program(graph, serialised(written, TRAINING, _TRAINING_OPSET, names), names)
