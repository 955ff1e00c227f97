"""TensorFlow gets a function to trace, in the patterns that Grappler fuses."""

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from . import (  # noqa: F401 (they register their operators)
    broadcasting,
    convolutions,
    dense,
    elementwise,
    norms,
    pools,
    recurrent,
    tensors,
)
from .hardware import check_precision, kernels_for
from .program import program_of
from .table import OPERATORS


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    """Most of the CPU's kernels have no nchw, and oneDNN's would reorder it at each layer."""
    return ("nhwc", "nchw") if target.device == "cuda" else ("nhwc",)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    check_precision(target)
    return program_of(OPERATORS.lower(graph), target, kernels_for(target))
