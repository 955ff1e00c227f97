"""The reference's converter: one call for each node, or the source module as it was written.

Nothing is fused, folded or done in place, and every weight can be replaced afterwards.
"""

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from .generated import generated_program
from .placing import data_formats as data_formats
from .source import source_program
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if source and source.module:
        return source_program(graph, target, source)
    return generated_program(OPERATORS.lower(graph), OPERATORS, target)
