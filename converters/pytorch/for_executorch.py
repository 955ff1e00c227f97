"""ExecuTorch's converter. It does not fuse attention, since the fused form lowers to more nodes."""

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from .exportable import exportable_program
from .fusions import with_linear_layers


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    return exportable_program(graph, with_linear_layers)
