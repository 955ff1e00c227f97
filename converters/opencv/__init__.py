"""OpenCV reads ONNX itself: a user's own file, or else the graph written as ONNX again."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from ..onnxruntime.writer import file_or_graph
from .table import OPERATORS

TAKES_ANY_DTYPE = True
RUNS_ONNX_FILES = True


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    # OpenCV does not find an input whose name has a "#", as those of the parity gate have.
    return file_or_graph(graph, source, OPERATORS, renames=True)
