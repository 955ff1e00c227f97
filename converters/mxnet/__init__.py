"""MXNet gets a symbol. On the CPU it stays NCHW: oneDNN keeps a blocked layout of its own."""

from mxnet import sym
from mxnet.name import Prefix
from mxnet.symbol import Symbol

from samegraph.backends.contracts import Program, Source
from samegraph.config.precisions import changes_types
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.model import Graph
from samegraph.graph.passes.layout import Layout
from samegraph.graph.tags import tag

from .attention import with_fused_attention
from .cuda import in_nhwc, with_pools_rounding_up
from .editing import without_dead_nodes
from .operators import dense, elementwise, norms, ranks, reductions, spatial, tensors  # noqa: F401
from .operators.recurrent import with_weights_in_one
from .passes import (
    changing_recurrences,
    may_fuse,
    with_dense_layers,
    with_plain_joins,
    with_scalars,
    with_shared_ties,
)
from .precision import NOT_IN_FLOAT64, check_precision, with_casts
from .storage import check_storable, stored_dtype, stored_shape
from .table import OPERATORS
from .transposes import with_images_transposed_last, with_moves_merged
from .weights import with_constants_folded, with_parameters_packed

# On CUDA the kernels ask for tensor cores whatever the type, which would narrow float32.
_HAS_ATTENTION = (("cpu", Precision.FP32), ("cuda", Precision.FP16))


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    has_both = target.device == "cuda" and target.precision != Precision.FP64
    return ("nchw", "nhwc") if has_both else ("nchw",)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = _lowered(graph, target)
    images = Layout()
    check_precision(graph, target)
    if target.device == "cuda":
        graph = with_pools_rounding_up(graph)
    if target.data_format == "nhwc":
        graph, images = in_nhwc(graph)
        graph = _lowered(graph, target)  # MXNet pads only the last axes
    graph, layout = _for_kernels(graph, target)
    graph = with_casts(graph, target.precision)
    names = {name: f"leaf{index}" for index, name in enumerate((*graph.inputs, *graph.weights))}
    leaves = {name: _variable(graph, name, handle) for name, handle in names.items()}
    outputs = OPERATORS.evaluate(graph, leaves, scope=lambda index, _: Prefix(tag(index)))
    if graph.loss:
        outputs = _with_loss(
            outputs, graph.outputs.index(graph.loss), target.precision == Precision.FP16
        )
    native = sym.Group(outputs), may_fuse(graph)
    return Program(graph, native, names, layout.after(images), target.data_format)


def _lowered(graph: Graph, target: Target) -> Graph:
    avoided = list(NOT_IN_FLOAT64) if target.precision == Precision.FP64 else []
    # oneDNN's Deconvolution can write through a null pointer in backward, and has only float32.
    if target.device == "cpu" and (graph.training or changes_types(target.precision)):
        avoided.append("ConvTranspose")
    if not graph.training:
        avoided += changing_recurrences(graph)
    graph = OPERATORS.lower(graph, avoided)
    check_storable(graph)
    return graph


def _for_kernels(graph: Graph, target: Target) -> tuple[Graph, Layout]:
    graph = with_scalars(with_constants_folded(graph))
    graph, layout = with_dense_layers(with_shared_ties(graph))
    if (target.device, target.precision) in _HAS_ATTENTION:
        graph = with_fused_attention(without_dead_nodes(graph))
    graph = with_moves_merged(with_weights_in_one(graph))
    if graph.training:
        graph, layout = with_parameters_packed(graph, layout)
        if target.device == "cpu":
            graph = with_plain_joins(with_images_transposed_last(graph))
        return graph, layout
    return with_constants_folded(graph), layout


def _with_loss(outputs: list[Symbol], loss_index: int, is_scaled: bool) -> list[Symbol]:
    """Mark the loss as the only output with a gradient. A scaled loss is one more, last output."""
    heads = list(map(sym.stop_gradient, outputs))
    if is_scaled:
        return [*heads, sym.make_loss(outputs[loss_index] * sym.var("loss_scale", shape=(1,)))]
    heads[loss_index] = sym.make_loss(outputs[loss_index])
    return heads


def _variable(graph: Graph, name: str, handle: str) -> Symbol:
    kind = graph.types[name]
    return sym.var(handle, shape=stored_shape(kind.shape), dtype=stored_dtype(kind.dtype))
