"""The module that a graph was exported from, with that graph's weights, mode and loss."""

import torch
from torch import nn

from samegraph.contracts import BoundModule
from samegraph.errors import Failure, Unsupported
from samegraph.graph.loss import loss_nodes
from samegraph.graph.model import Graph

from .table import OPERATORS


class SourceNetwork(nn.Module):
    """Only batch norm and `nn.Dropout` change with the mode, just as in the exported graph."""

    def __init__(self, bound: BoundModule, graph: Graph) -> None:
        super().__init__()
        self.network, self._call, self._graph = bound.network.eval(), bound.call, graph
        self._loss_nodes = loss_nodes(graph)
        self._changes_inputs: bool | None = None
        expected = sorted(node.attributes["ratio"] for node in graph.nodes_of("Dropout"))
        for layer in self.network.modules():
            if isinstance(layer, nn.Dropout):
                layer.train(bool(expected))
            elif isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.training = graph.training
            elif isinstance(layer, nn.RNNBase):
                layer.training, layer.dropout = graph.training, 0.0  # cuDNN's backward needs it
        # Parity runs without dropout, so it would not see this difference.
        ratios = {layer.p for layer in self.network.modules() if isinstance(layer, nn.Dropout)}
        if any(all(abs(ratio - own) > 1e-6 for own in ratios) for ratio in expected):
            raise Failure("the graph's dropout differs from the source module's")
        stored = self.network.state_dict()
        for name in graph.state:
            if name not in stored:
                raise Unsupported(f"the module has no weight {name}: it may reuse a batch norm")
        for name in graph.weights.keys() & stored.keys():
            stored[name].copy_(torch.tensor(graph.weights[name]))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        graph = self._graph
        given = inputs[: len(inputs) - len(graph.targets)]
        if self._changes_inputs is False:
            outputs = self._call(*given)
        else:  # a module that works in place would get other inputs on each call
            with torch.inference_mode(False):
                copies = [x.clone() for x in given]
            outputs = self._call(*copies)
            self._changes_inputs = any(x._version for x in copies)
        if not graph.training:
            return tuple(outputs)
        values = dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=False))
        return tuple(OPERATORS.evaluate(graph, values, self._loss_nodes))
