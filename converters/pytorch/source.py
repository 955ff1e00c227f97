"""The module that a graph was exported from, with that graph's weights, mode and loss."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from samegraph.backends.contracts import BoundModule, Program, Source
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.loss import loss_nodes
from samegraph.graph.model import Array, Graph
from samegraph.graph.store import release_pages

from .folded import unfold
from .generated import generated
from .placement import master_type, place, set_format
from .table import OPERATORS
from .trials import trial_outputs


def source_program(graph: Graph, target: Target, source: Source) -> Program:
    assert source.module is not None
    graph = source.graph or graph
    data_format = target.data_format
    module = SourceNetwork(source.module(graph.model_inputs), graph, master_type(target))
    place(module, target)
    program = Program(graph, module, {}, data_format=data_format)
    # A user's module may `view` its images, which fails channels-last.
    if data_format == "nhwc" and not source.is_exact and trial_outputs(program, target) is None:
        set_format(module, data_format := "nchw")
    stored = module.network.state_dict(keep_vars=True)
    handles = {name: stored[name] for name in graph.state}
    return replace(program, handles=handles, data_format=data_format)


class SourceNetwork(nn.Module):
    """The module in the graph's mode, followed by the graph's loss."""

    def __init__(self, bound: BoundModule, graph: Graph, floating: torch.dtype) -> None:
        super().__init__()
        self.network, self._call, self._graph = bound.network, bound.call, graph
        self._input_count = len(graph.model_inputs)
        self._changes_inputs: bool | None = None
        self.loss = generated(_loss_graph(graph), OPERATORS, floating) if graph.training else None
        # A user's factory may give a module that an earlier program has changed.
        self.network.to(floating)
        self.restore()

    def _set_mode(self) -> None:
        graph = self._graph
        self.network.train(graph.training)
        # The parity gate removes dropout from the graph, and the module must follow.
        if not (graph.unsupported_reason or graph.nodes_of("Dropout")):
            for layer in self.network.modules():
                if isinstance(layer, nn.Dropout):
                    layer.eval()

    def restore(self) -> None:
        """Unfold every batch norm, and reset every weight to the graph's value."""
        graph = self._graph
        unfold(self.network)
        self._set_mode()
        stored = self.network.state_dict()
        for name in graph.state:
            if name not in stored:
                raise Unsupported(f"the module has no weight {name}: it may reuse a batch norm")
        for name in graph.weights.keys() & stored.keys():
            stored[name].copy_(torch.tensor(graph.weights[name]))
            release_pages([graph.weights[name]])

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self._model_outputs(inputs[: self._input_count])
        if self.loss is None:
            return tuple(outputs)
        return tuple(self.loss(*outputs, *inputs[self._input_count :]))

    def _model_outputs(self, given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Call the module, on copies of the inputs if its first call changed them in place."""
        if torch.compiler.is_compiling():  # which drops the copies that nothing changes
            return self._call(*(x.clone() for x in given))
        if self._changes_inputs is not None:
            return self._call(*([x.clone() for x in given] if self._changes_inputs else given))
        with torch.inference_mode(False):
            copies = [x.clone() for x in given]
        outputs = self._call(*copies)
        self._changes_inputs = any(x._version for x in copies)
        return outputs


def outputs_in_training(module: SourceNetwork, inputs: Sequence[Array]) -> list[Array] | None:
    """Run an inference program's module in `train()` mode. Returns None if it fails there."""
    module.network.train()
    try:
        with torch.no_grad():
            return [x.numpy() for x in module(*map(torch.tensor, inputs))]
    except Exception:
        return None
    finally:
        module.restore()


def _loss_graph(graph: Graph) -> Graph:
    inputs = graph.model_outputs + graph.targets
    nodes = tuple(loss_nodes(graph))
    constants = {x: graph.weights[x] for node in nodes for x in node.inputs if x in graph.weights}
    return Graph(nodes, graph.types, inputs, graph.outputs, constants)
