"""ONNX Runtime infers from a user's own file, and else gets the graph written as ONNX again."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.model import Graph
from samegraph.graph.operators import OperatorTable
from samegraph.graph.passes.layout import Layout

from . import (  # noqa: F401 (they register)
    attention,
    dense,
    elementwise,
    norms,
    recurrent,
    spatial,
    tensors,
)
from .cuda import table_for_cuda, with_images_channels_last, with_slices_merged
from .guards import with_own_outputs, without_constant_outputs, without_stray_gradients
from .precision import check_precision, lacking, with_casts
from .table import INFERENCE, TRAINING
from .writer import serialised

TAKES_ANY_DTYPE = True
RUNS_ONNX_FILES = True
_INFERENCE_OPSET = 21
_BFLOAT16_OPSET = 22  # the first whose convolutions take it
_TRAINING_OPSET = 17  # the gradient builder reads a reduction's axes as an attribute


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    """Only CUDA's inference kernels have nhwc. On the CPU the runtime picks a layout of its own."""
    has_both = target.device == "cuda" and not graph.training and target.precision != Precision.FP64
    return ("nchw", "nhwc") if has_both else ("nchw",)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    check_precision(graph, target)
    table = TRAINING if graph.training else INFERENCE
    if target.device == "cuda":
        table = table_for_cuda(graph.training, target)
    if graph.training:
        return _for_training(table.lower(graph, lacking(graph, target)), target)
    return for_inference(graph, target, source, table)


def for_inference(
    graph: Graph, target: Target, source: Source | None, table: OperatorTable
) -> Program:
    if source and source.file:
        return Program(graph, source.file, {}, data_format=target.data_format)
    graph = table.lower(graph, lacking(graph, target))
    layout = Layout()
    if target.data_format == "nhwc":
        graph, layout = with_images_channels_last(graph)
    graph = with_casts(graph, target.precision)
    names = {name: name for name in graph.types}
    opset = _BFLOAT16_OPSET if target.precision == Precision.BF16 else _INFERENCE_OPSET
    model = serialised(graph, INFERENCE, opset, names)
    return Program(graph, model, names, layout, target.data_format)


def _for_training(graph: Graph, target: Target) -> Program:
    guarded = without_constant_outputs(without_stray_gradients(graph))
    written = with_own_outputs(with_casts(guarded, target.precision))
    if target.device == "cuda":  # where recurrent layers are unrolled, into a slice for each step
        written = with_slices_merged(written)
    # The gradient builder makes names by adding to these, so a user's own could clash.
    names = {name: f"t{index}" for index, name in enumerate(written.types)}
    return Program(graph, serialised(written, TRAINING, _TRAINING_OPSET, names), names)
