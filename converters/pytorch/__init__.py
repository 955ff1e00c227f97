"""PyTorch runs the source module where there is one, and else code generated from the graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import torch
from torch import fx, nn

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph, Node
from samegraph.precisions import is_narrow

from . import dense, elementwise, norms, recurrent, spatial, tensors  # noqa: F401 (they register)
from .source import SourceNetwork
from .table import OPERATORS

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    if not any(len(node.attributes["kernel"]) == 2 for node in graph.nodes_of("Conv")):
        return ("nchw",)
    # oneDNN is faster channels-last. cuDNN is so only with tensor cores.
    is_last = target.precision == "fp32" if target.device == "cpu" else is_narrow(target.precision)
    return ("nhwc", "nchw") if is_last else ("nchw", "nhwc")


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    if source is None or source.module is None:
        names = {name: f"weight{index}" for index, name in enumerate(graph.state)}
        module = _generated(OPERATORS.lower(graph), names, _DTYPES[target.precision])
    else:
        graph = source.graph or graph
        names = {name: f"network.{name}" for name in graph.state}
        module = SourceNetwork(source.module(graph.model_inputs), graph)
    module.to(target.device, _DTYPES[target.precision])
    channels_last = target.data_format == "nhwc"
    if channels_last:
        _set_format(module, torch.channels_last)
        if source and source.module and not source.is_exact and not _runs(module, graph):
            _set_format(module, torch.contiguous_format)
            channels_last = False
    stored = module.state_dict(keep_vars=True)
    handles = {name: stored[attribute] for name, attribute in names.items()}
    return Program(graph, module, handles, data_format="nhwc" if channels_last else "nchw")


def _set_format(module: nn.Module, memory_format: torch.memory_format) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=memory_format)


def _runs(module: nn.Module, graph: Graph) -> bool:
    """A user's module may `view` its images, which fails channels-last."""
    kinds = [graph.types[name] for name in graph.inputs]
    zeros = [torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype)) for kind in kinds]
    try:
        with torch.no_grad():
            module(*(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in zeros))
    except RuntimeError:
        return False
    return True


def _generated(graph: Graph, names: dict[str, str], dtype: torch.dtype) -> nn.Module:
    """Straight-line code with one call per node."""
    holder, code = nn.Module(), fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(code)
    leaves = {name: code.placeholder(f"input{index}") for index, name in enumerate(graph.inputs)}
    parameters = set(graph.parameters)
    for index, (name, array) in enumerate(graph.weights.items()):
        attribute, tensor = names.get(name, f"constant{index}"), torch.from_numpy(array.copy())
        if name in parameters:
            holder.register_parameter(attribute, nn.Parameter(tensor))
        else:
            holder.register_buffer(attribute, tensor)
        leaves[name] = code.get_attr(attribute)
    floating = {"dtype": str(dtype).removeprefix("torch.")}
    nodes = (
        replace(node, attributes=floating) if node.attributes == {"dtype": "float32"} else node
        for node in graph.nodes
    )
    proxies = {name: fx.Proxy(leaf, tracer) for name, leaf in leaves.items()}
    outputs = OPERATORS.evaluate(graph, proxies, nodes, lambda _, node: _labelling(code, node))
    code.output(tuple(output.node for output in outputs))
    return fx.GraphModule(holder, code)


@contextmanager
def _labelling(code: fx.Graph, node: Node) -> Iterator[None]:
    before = len(code.nodes)
    yield
    for call in islice(reversed(code.nodes), len(code.nodes) - before):
        call.meta["node"] = node.name
