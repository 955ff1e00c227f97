"""Code generated from the graph, whether or not there is a source module."""

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from .generated import generated_program
from .placing import data_formats as data_formats
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    return generated_program(OPERATORS.lower(graph), OPERATORS, target)
