"""Folds a module's batch norms into its convolutions, and unfolds them again.

The layers stay where they are, with their attributes, since the code around them may read those.
"""

import torch
from torch import nn

from samegraph.graph.model import Array


class _FoldedNorm(nn.Module):
    """A folded batch norm, which runs only its child layers: timm's hold their activation."""

    unfolded_class: type

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self._modules.values():
            x = layer(x)
        return x


def fold(conv: nn.Module, norm: nn.Module, filters: Array, bias: Array) -> None:
    """Give the convolution the folded `filters` and `bias`, and switch the norm off."""
    conv.weight.data.copy_(torch.tensor(filters))
    if conv.bias is None:
        conv.bias = nn.Parameter(conv.weight.new_empty(bias.shape))
        conv.has_folded_bias = True
    conv.bias.data.copy_(torch.tensor(bias))
    norm.unfolded_class = type(norm)
    norm.__class__ = _FoldedNorm


def unfold(network: nn.Module) -> None:
    """Switch the batch norms on again. The caller must then restore the convolutions' weights."""
    for layer in network.modules():
        if isinstance(layer, _FoldedNorm):
            layer.__class__ = layer.unfolded_class
        elif vars(layer).pop("has_folded_bias", False):
            layer.bias = None
