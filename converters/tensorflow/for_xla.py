"""The same function for XLA, less the kernels that it cannot compile."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.precisions import HALF_TYPES
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph

from . import TAKES_ANY_DTYPE as TAKES_ANY_DTYPE
from .hardware import check_precision
from .program import program_of
from .table import OPERATORS


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    """On the CPU XLA convolves channels-last either way, so nchw is not worth a second compile."""
    has_both = target.device == "cuda" or target.data_format == "nchw"
    return ("nhwc", "nchw") if has_both else ("nhwc",)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if target.device == "mps":
        raise Unsupported("XLA does not compile for Apple's GPU")
    if target.device == "cpu" and target.precision in HALF_TYPES:
        raise Unsupported(f"on the CPU, XLA widens {target.precision} to float32 to compute")
    check_precision(target)
    avoided = ["Resize"] if graph.training else []  # it has no gradient for half-pixel centres
    return program_of(OPERATORS.lower(graph, avoided), target, "XLA")
