"""TensorFlow gets a function to trace, in the patterns that Grappler fuses."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.precisions import is_narrow
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from .hardware import check_precision, kernels_for
from .operators import (  # noqa: F401 (they register their operators)
    attention,
    broadcasting,
    convolutions,
    dense,
    elementwise,
    norms,
    pools,
    recurrent,
    tensors,
)
from .program import program_of
from .table import OPERATORS

TAKES_ANY_DTYPE = True


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    """Most of the CPU's kernels have no nchw, and oneDNN's would reorder it at each layer."""
    if target.device != "cuda":
        return ("nhwc",)
    # Tensor cores want channels last, and cuDNN's other kernels channels first.
    return ("nhwc", "nchw") if is_narrow(target.precision) else ("nchw", "nhwc")


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    check_precision(target)
    return program_of(OPERATORS.lower(graph), target, kernels_for(target))
