"""A module generated from the graph, for the engines whose importer takes `torch.export`."""

import torch

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Graph

from .fusions import fused
from .gate_order import with_kernel_weights
from .generated import generated
from .table import OPERATORS


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    """The program's `native` is the module, and example inputs to trace it on."""
    graph = fused(with_kernel_weights(OPERATORS.lower(graph)))
    module = generated(graph, OPERATORS, torch.float32).eval().requires_grad_(False)
    kinds = [graph.types[name] for name in graph.inputs]
    examples = tuple(torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype)) for kind in kinds)
    return Program(graph, (module, examples), {})
