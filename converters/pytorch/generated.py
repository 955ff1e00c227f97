"""Writes a lowered graph as a module of straight-line code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import fx, nn

from samegraph.backends.contracts import Program
from samegraph.config.settings import Target
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import OperatorTable
from samegraph.graph.store import release_pages

from .placement import master_type, place


def generated_program(graph: Graph, table: OperatorTable, target: Target) -> Program:
    """Generate a module and put it on its device. Every weight that a node reads has a handle."""
    module = generated(graph, table, master_type(target))
    place(module, target, keeps_float64=True)
    stored = module.state_dict(keep_vars=True)
    handles = {name: stored[attribute] for name, attribute in _attributes(graph).items()}
    return Program(graph, module, handles, data_format=target.data_format)


def _attributes(graph: Graph) -> dict[str, str]:
    return {name: f"weight{index}" for index, name in enumerate(graph.weights)}


def generated(graph: Graph, table: OperatorTable, floating: torch.dtype) -> nn.Module:
    """Generate an FX module from the graph, with `floating` for its casts to float32."""
    holder = nn.Module()
    code = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(code)
    leaves = {name: code.placeholder(f"input{index}") for index, name in enumerate(graph.inputs)}
    parameters = set(graph.parameters)
    for name, attribute in _attributes(graph).items():
        array = graph.weights[name]
        is_widened = floating == torch.float64 and array.dtype == np.float32
        tensor = torch.from_numpy(array.astype(np.float64 if is_widened else array.dtype, "C"))
        release_pages([array])
        if name in parameters:
            holder.register_parameter(attribute, nn.Parameter(tensor))
        else:
            holder.register_buffer(attribute, tensor)
        leaves[name] = code.get_attr(attribute)
    to_floating = {"dtype": str(floating).removeprefix("torch.")}
    nodes = (
        replace(node, attributes=to_floating) if node.attributes == {"dtype": "float32"} else node
        for node in graph.nodes
    )
    proxies = {name: fx.Proxy(leaf, tracer) for name, leaf in leaves.items()}
    outputs = table.evaluate(graph, proxies, nodes, lambda _, node: _labelling(code, node))
    code.output(tuple(output.node for output in outputs))
    return fx.GraphModule(holder, code)


@contextmanager
def _labelling(code: fx.Graph, node: Node) -> Iterator[None]:
    before = len(code.nodes)
    yield
    for call in islice(reversed(code.nodes), len(code.nodes) - before):
        call.meta["makes"] = node.output
