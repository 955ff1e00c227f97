"""A module generated from the graph, for the engines whose importer takes `torch.export`."""

from collections.abc import Callable
from dataclasses import replace

import torch

from samegraph.backends.contracts import Program
from samegraph.graph.builder import GraphBuilder
from samegraph.graph.model import Graph, TensorType
from samegraph.graph.passes.modes import pruned

from .gate_order import with_kernel_weights
from .generated import generated
from .table import OPERATORS


def exportable_program(graph: Graph, fuse: Callable[[Graph], Graph]) -> Program:
    """The program's `native` is the module, and example inputs to trace it on.

    `fuse` recovers those of PyTorch's calls that the engine runs better than their parts.
    """
    graph = _with_weights_as_in_linear(fuse(with_kernel_weights(OPERATORS.lower(graph))))
    module = generated(graph, OPERATORS, torch.float32).eval().requires_grad_(False)
    kinds = [graph.types[name] for name in graph.inputs]
    examples = tuple(torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype)) for kind in kinds)
    return Program(graph, (module, examples), {})


def _with_weights_as_in_linear(graph: Graph) -> Graph:
    """Store each dense layer's weight as `nn.Linear` does. ExecuTorch delegates no other form."""
    types, weights, nodes = dict(graph.types), dict(graph.weights), []
    fresh_name = GraphBuilder(types).fresh_name
    for node in graph.nodes:
        is_dense = node.op in ("Gemm", "Linear") and node.inputs[1] in weights
        if is_dense and not node.attributes["transpose_b"]:
            x, stored, *bias = node.inputs
            name = fresh_name(f"{stored}:transposed")
            weights[name] = weights[stored].T
            types[name] = TensorType(weights[name].shape, types[stored].dtype)
            node = replace(node, inputs=(x, name, *bias), attributes={"transpose_b": True})
        nodes.append(node)
    return pruned(replace(graph, nodes=tuple(nodes), types=types, weights=weights))
