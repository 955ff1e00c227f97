"""Builds a network's PyTorch module, and gives it seeded weights."""

import math
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import nn

from .catalogue import NETWORKS

_CALIBRATION_BATCH = 4


def build(name: str) -> nn.Module:
    """The architecture alone: its weights are whatever the constructor left."""
    module, factory = NETWORKS[name].factory.split(":")
    return getattr(import_module(module, __package__), factory)()


@torch.no_grad()
def seeded(network: nn.Module, sample_shape: tuple[int, ...], seed: int) -> nn.Module:
    """Gives the network weights under which its outputs depend on its inputs.

    Default initialisations shrink the signal until any converter would pass a comparison.
    The numbers come from NumPy, so that they do not change with the PyTorch release.
    """
    random = np.random.default_rng(seed)

    def draw(tensor: torch.Tensor, deviation: float, mean: float = 0) -> None:
        values = random.standard_normal(tuple(tensor.shape), dtype=np.float32)
        tensor.copy_(torch.from_numpy(values).mul_(deviation).add_(mean))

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
    batch = random.standard_normal((_CALIBRATION_BATCH, *sample_shape))
    # In float64, so that every machine rounds to the same float32.
    _calibrate(network.double().eval(), torch.from_numpy(batch))
    return network.float()


def _calibrate(network: nn.Module, batch: torch.Tensor) -> None:
    """Take running statistics from one batch, and bring the logits to about unit size."""

    def adopt_statistics(layer: nn.Module, inputs: Any) -> None:
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)

    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(adopt_statistics) for layer in norms]
    logits = network(batch)
    for hook in hooks:
        hook.remove()
    # Large logits saturate the softmax, and the gradients become slow denormals.
    head = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    head.weight.mul_(2.0 ** -round(math.log2(logits.std().item())))
