"""Builds a network's PyTorch module, and gives it seeded weights."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import nn

from samegraph.config.model_spec import ModelSpec

_CALIBRATION_BATCH = 4
_FROZEN_SEED = 1_000_003  # not a likely --seed, whose other layers would repeat these values
_NORMS = (nn.LayerNorm, nn.GroupNorm)


def build(spec: ModelSpec) -> nn.Module:
    """Build one of the zoo's networks. Its weights are whatever the constructor left."""
    network = spec.network
    module, name = network.factory.split(":")
    factory = getattr(import_module(f".networks.{module}", __package__), name)
    return factory(network.input_shape, network.classes, **network.settings)


def examples(spec: ModelSpec) -> dict[str, torch.Tensor]:
    network = spec.network
    dtype = torch.int64 if network.takes_tokens else torch.float32
    return {
        name: torch.ones(2, *(shape or network.input_shape), dtype=dtype)
        for name, shape in network.inputs.items()
    }


class _Draws:
    """Fills tensors with normal values from NumPy, which do not change with the PyTorch release."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.filled: set[int] = set()

    def __call__(self, tensor: torch.Tensor, deviation: float, mean: float = 0) -> None:
        values = self.random.standard_normal(tuple(tensor.shape), dtype=np.float32)
        tensor.copy_(torch.from_numpy(values).mul_(deviation).add_(mean))
        self.filled.add(id(tensor))


@torch.no_grad()
def seeded(
    network: nn.Module,
    inputs: Sequence[torch.Tensor],
    seed: int,
    draws_all: bool = False,
) -> nn.Module:
    """Give the network seeded weights under which its outputs depend on inputs like these.

    Default initialisations shrink the signal until any converter would pass a comparison.
    Layers of unusual kinds keep their weights, unless `draws_all` is set.
    """
    draw = _Draws(seed)
    _draw_layers(network, draw, draws_all)
    # Checkpoints hold only the weights that train, so frozen ones must be the same for any seed.
    if hasattr(network, "frozen"):
        _draw_layers(network.frozen, _Draws(_FROZEN_SEED), draws_all)
    if hasattr(network, "adjust_weights"):
        network.adjust_weights()
    # In float64, so that every machine rounds to the same float32.
    _calibrate(network.double().eval(), [_batch_like(x, draw.random) for x in inputs])
    return network.float()


def _draw_layers(network: nn.Module, draw: _Draws, draws_all: bool) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            draw(layer.weight, 0.1, mean=1)
        elif isinstance(layer, nn.Conv2d | nn.Linear):
            draw(layer.weight, math.sqrt(2 / layer.weight[0].numel()))
        elif isinstance(layer, nn.RNNBase):
            for weight in layer.parameters():
                draw(weight, math.sqrt(1 / layer.hidden_size))
        if isinstance(getattr(layer, "bias", None), torch.Tensor):
            draw(layer.bias, 0.1)
    if draws_all:
        for layer in network.modules():
            _draw_the_rest(layer, draw)


def _draw_the_rest(layer: nn.Module, draw: _Draws) -> None:
    for weight in layer.parameters(recurse=False):
        if id(weight) in draw.filled:
            continue
        if isinstance(layer, nn.ConvTranspose2d):
            draw(weight, math.sqrt(2 * math.prod(layer.stride) / weight[:, 0].numel()))
        elif weight.dim() in (2, 3) and weight[0].numel() > 1 and len(weight) > 1:
            draw(weight, math.sqrt(1 / weight[0].numel()))
        else:
            draw(weight, 0.1, mean=1 if isinstance(layer, _NORMS) else 0)


def _batch_like(example: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    shape = (_CALIBRATION_BATCH, *example.shape[1:])
    if example.is_floating_point():
        return torch.from_numpy(random.standard_normal(shape))
    return torch.from_numpy(random.integers(2, size=shape))  # which suits every table and mask


def _calibrate(network: nn.Module, inputs: list[torch.Tensor]) -> None:
    """Take running statistics from one batch, and bring the logits to about unit size."""

    def adopt_statistics(layer: nn.Module, inputs: Any) -> None:
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)

    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(adopt_statistics) for layer in norms]
    made = network(*inputs)
    for hook in hooks:
        hook.remove()
    if isinstance(made, list | dict):  # detections, or the maps of a segmentation model
        return
    logits = made[0] if isinstance(made, tuple) else made
    # One number for each sample has too little spread to go by.
    size = logits.std() if logits[0].numel() > 1 else logits.abs().max()
    # Large logits saturate the softmax, and the gradients become slow denormals.
    for layer in _output_layers(network):
        layer.weight.mul_(2.0 ** -round(math.log2(size.item())))


def _output_layers(network: nn.Module) -> list[nn.Module]:
    """The layers that give the logits: those that the network names, or else its last."""
    if hasattr(network, "output_layers"):
        return list(network.output_layers())
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1:]
