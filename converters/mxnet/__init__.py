"""MXNet gets a symbol. It stays NCHW: oneDNN keeps its own blocked layout between operators."""

from mxnet import sym
from mxnet.name import Prefix
from mxnet.symbol import Symbol

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph
from samegraph.graph.tags import tag

from . import dense, elementwise, norms, ranks, recurrent, reductions, spatial, tensors  # noqa: F401
from .passes import may_fuse, with_dense_layers, with_scalars, with_shared_ties
from .storage import check_storable, stored_dtype, stored_shape
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    # oneDNN's Deconvolution can write through a null pointer in backward.
    crashes = graph.training and target.device == "cpu"
    graph = OPERATORS.lower(graph, avoided=["ConvTranspose"] if crashes else [])
    check_storable(graph)
    graph, layout = with_dense_layers(with_shared_ties(with_scalars(graph)))
    names = {name: f"leaf{index}" for index, name in enumerate((*graph.inputs, *graph.weights))}
    leaves = {name: _variable(graph, name, handle) for name, handle in names.items()}
    outputs = OPERATORS.evaluate(graph, leaves, scope=lambda index, _: Prefix(tag(index)))
    if graph.training:
        outputs = [
            sym.make_loss(output) if name == graph.loss else sym.stop_gradient(output)
            for name, output in zip(graph.outputs, outputs, strict=True)
        ]
    return Program(graph, (sym.Group(outputs), may_fuse(graph)), names, layout)


def _variable(graph: Graph, name: str, handle: str) -> Symbol:
    kind = graph.types[name]
    return sym.var(handle, shape=stored_shape(kind.shape), dtype=stored_dtype(kind.dtype))
