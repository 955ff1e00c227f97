"""PyTorch runs the source module where there is one, and else code generated from the graph."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.model import Graph

from . import from_graph
from .deploying import deploy
from .half_lstm import round_lstm_inputs
from .operators import (  # noqa: F401 (they register)
    attention,
    dense,
    elementwise,
    norms,
    recurrent,
    spatial,
    tensors,
)
from .placement import data_formats as data_formats
from .source import source_program

TAKES_ANY_DTYPE = True


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    # An export rounds a user's constants to float32, and in float64 that is another network.
    is_another = target.precision == Precision.FP64 and not (
        graph.unsupported_reason or (source and source.is_exact)
    )
    if not (source and source.module) or is_another:
        return from_graph.convert(graph, target, source)
    program = source_program(graph, target, source)
    if graph.training:
        round_lstm_inputs(program.native, target)
    else:
        deploy(program, graph.weights, target, source.is_exact)
    return program
