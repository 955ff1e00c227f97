"""The inference model for TensorRT, which chooses its own layouts and has kernels of its own."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from . import RUNS_ONNX_FILES as RUNS_ONNX_FILES
from . import TAKES_ANY_DTYPE as TAKES_ANY_DTYPE
from . import for_inference
from .precision import check_precision
from .table import INFERENCE


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    check_precision(graph, target)
    return for_inference(graph, target, source, INFERENCE)
