"""Tuned code generated from the graph, whether or not there is a source module."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.precisions import HALF_TYPES
from samegraph.config.settings import Target
from samegraph.graph.model import Graph
from samegraph.graph.passes.precision import product_weights
from samegraph.graph.shapes import PRODUCTS

from .fusions import fused
from .gate_order import with_kernel_weights
from .generated import generated_program
from .half_lstm import round_lstm_inputs
from .in_place import in_place
from .placement import data_formats as data_formats
from .placement import store_in_half
from .table import OPERATORS

TAKES_ANY_DTYPE = True


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = fused(with_kernel_weights(OPERATORS.lower(graph)))
    program = generated_program(in_place(graph, target.precision in HALF_TYPES), OPERATORS, target)
    if graph.training:
        round_lstm_inputs(program.native, target)
    else:
        rounded = product_weights(graph, (*PRODUCTS, "Linear", "Recurrent"))
        store_in_half((program.handles[name] for name in rounded), target)
    return program
