"""PyTorch runs the source module where there is one, and else code generated from the graph."""

import torch
from torch import fx, nn

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph

from . import dense, spatial, tensors  # noqa: F401 (they register their operators)
from .source import SourceNetwork
from .table import OPERATORS

_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    OPERATORS.require(graph)
    if source is None:
        names = {name: f"weight{index}" for index, name in enumerate(graph.weights)}
        module = _generated(graph, names)
    else:
        names = {name: f"network.{name}" for name in graph.state}
        module = SourceNetwork(source(), graph)
    module.to(target.device, _DTYPES[target.precision])
    # oneDNN is faster channels-last. cuDNN is so only with tensor cores, which fp32 rules out.
    channels_last = target.device == "cpu" and target.precision == "fp32"
    if channels_last:
        module.to(memory_format=torch.channels_last)
    stored = module.state_dict(keep_vars=True)
    handles = {name: stored[attribute] for name, attribute in names.items()}
    return Program(graph, module, handles, data_format="nhwc" if channels_last else "nchw")


def _generated(graph: Graph, names: dict[str, str]) -> nn.Module:
    """Straight-line code with one call per node."""
    holder, code = nn.Module(), fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(code)
    leaves = {name: code.placeholder(f"input{index}") for index, name in enumerate(graph.inputs)}
    parameters = set(graph.parameters)
    for name, attribute in names.items():
        tensor = torch.tensor(graph.weights[name])
        if name in parameters:
            holder.register_parameter(attribute, nn.Parameter(tensor))
        else:
            holder.register_buffer(attribute, tensor)
        leaves[name] = code.get_attr(attribute)
    outputs = OPERATORS.evaluate(graph, {k: fx.Proxy(leaf, tracer) for k, leaf in leaves.items()})
    code.output(tuple(output.node for output in outputs))
    return fx.GraphModule(holder, code)
