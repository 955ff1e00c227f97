"""The reference's converter: one call for each node, or the source module as it was written.

Nothing is fused, folded or done in place, and every weight can be replaced afterwards.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from samegraph.backends.contracts import Program, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Array, Graph, Node

from .generated import generated_program
from .placement import data_formats as data_formats
from .source import source_program
from .table import OPERATORS

TAKES_ANY_DTYPE = True
_SWITCH_SECONDS = 1e-4


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if source and source.module:
        return source_program(graph, target, source)
    return generated_program(OPERATORS.lower(graph), OPERATORS, target)


def lowered(graph: Graph) -> Graph:
    """The graph in the operators that `evaluate_node` takes."""
    return OPERATORS.lower(graph)


def evaluate_node(graph: Graph, node: Node, operands: list[Array]) -> list[Array]:
    """One node's outputs, computed at once."""
    # PyTorch takes no array that is read-only or has negative strides.
    arrays = (x.copy() if min(x.strides, default=0) < 0 else x for x in map(np.asarray, operands))
    tensors = [torch.from_numpy(np.require(x, requirements="W")) for x in arrays]
    if node.op == "BatchNormalization":  # it updates its running statistics in place
        tensors[3:] = [tensor.clone() for tensor in tensors[3:]]
    if node.op == "CacheUpdate":  # it writes in place too
        tensors[0] = tensors[0].clone()
    made = OPERATORS.apply(node, tensors, graph.types)
    return [tensor.numpy() for tensor in (made if node.extra_outputs else [made])]


@contextmanager
def in_two_threads() -> Iterator[None]:
    """Let two Python threads run programs at once, each on half of PyTorch's threads."""
    threads, interval = torch.get_num_threads(), sys.getswitchinterval()
    torch.set_num_threads(max(1, threads // 2))
    # By default a thread would wait up to 5 ms for the interpreter lock after every operator.
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        sys.setswitchinterval(interval)
