"""LiteRT's converter. It fuses attention, which LiteRT then runs wholly on XNNPACK."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from .exportable import exportable_program
from .fusions import fused


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    return exportable_program(graph, fused)
