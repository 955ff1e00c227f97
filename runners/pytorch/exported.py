"""Loads a model that was exported as PyTorch source."""

from pathlib import Path

import torch

from samegraph.exporting.contracts import LoadedModel, Signature
from samegraph.graph.model import Array, Arrays

from ..common.exported_source import import_model


def load(folder: Path, signature: Signature) -> LoadedModel:
    return _Loaded(import_model(folder).load())


class _Loaded(LoadedModel):
    biased_running_variance = False

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def weights(self) -> Arrays:
        return {name: x.numpy().copy() for name, x in self._model.state_dict().items()}

    def assign(self, weights: Arrays) -> None:
        self._model.load_state_dict({k: torch.tensor(x) for k, x in weights.items()}, strict=False)

    def infer(self, inputs: list[Array]) -> list[Array]:
        self._model.eval()
        with torch.no_grad():
            return self._run(inputs)

    def switch_dropout_off(self) -> list[float]:
        layers = [x for x in self._model.modules() if isinstance(x, torch.nn.Dropout)]
        rates = [layer.p for layer in layers]
        for layer in layers:
            layer.p = 0.0
        return rates

    def forward(self, inputs: list[Array]) -> list[Array]:
        self._model.train()
        return self._run(inputs)

    def _run(self, inputs: list[Array]) -> list[Array]:
        made = self._model(*map(torch.tensor, inputs))
        self._outputs = list(made) if isinstance(made, tuple) else [made]
        return [output.detach().numpy() for output in self._outputs]

    def backward(self, output_gradients: dict[int, Array]) -> Arrays:
        # An output that depends only on the inputs has no gradient to pass on.
        given = {k: x for k, x in output_gradients.items() if self._outputs[k].requires_grad}
        parameters = dict(self._model.named_parameters())
        gradients = torch.autograd.grad(
            [self._outputs[index] for index in given],
            list(parameters.values()),
            [torch.tensor(array) for array in given.values()],
            materialize_grads=True,
        )
        return {name: x.numpy() for name, x in zip(parameters, gradients, strict=True)}
