"""The module that a graph was exported from, with that graph's weights, mode and loss."""

import torch
from torch import nn

from samegraph.errors import Failure
from samegraph.graph.model import Graph

from .table import OPERATORS


class SourceNetwork(nn.Module):
    def __init__(self, network: nn.Module, graph: Graph) -> None:
        super().__init__()
        self.network = network.train(graph.training)
        self._loss = graph.nodes[-1] if graph.training else None
        dropouts = [layer for layer in network.modules() if isinstance(layer, nn.Dropout)]
        ratios = [node.attributes["ratio"] for node in graph.nodes_of("Dropout")]
        # Parity runs without dropout, so it would not see this difference.
        if ratios and sorted(ratios) != sorted(layer.p for layer in dropouts if layer.p):
            raise Failure("the graph's dropout differs from the source module's")
        for layer in dropouts:
            layer.train(bool(ratios))
        stored = network.state_dict()
        for name in graph.state:
            stored[name].copy_(torch.tensor(graph.weights[name]))

    def forward(self, images: torch.Tensor, *labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = self.network(images)
        if self._loss is None:
            return (logits,)
        return logits, OPERATORS.apply(self._loss, [logits, *labels])
