"""OpenVINO reads ONNX itself: a user's own file, or else the graph written as ONNX again."""

import openvino

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph

from ..onnxruntime.writer import file_or_graph
from . import integers  # noqa: F401 (it registers)
from .table import OPERATORS

TAKES_ANY_DTYPE = True
RUNS_ONNX_FILES = True
_READS_GROUP_NORM = (2026, 5)  # the oldest release that is known to


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if target.precision == Precision.FP64:
        raise Unsupported("OpenVINO computes float64 as float32")
    # 2026.0 and earlier take its scales to be per group, as they were before opset 21.
    is_old = tuple(map(int, openvino.__version__.split(".")[:2])) < _READS_GROUP_NORM
    return file_or_graph(graph, source, OPERATORS, ["GroupNormalization"] if is_old else [])
