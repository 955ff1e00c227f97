"""Takes a batch norm out of a module's work, and puts it back.

The layers stay where they are, with their attributes, since the code around them may read those.
"""

import torch
from torch import nn

from samegraph.graph.model import Array


class _FoldedNorm(nn.Module):
    """What is left is the layers that a norm holds: timm's have their activation inside."""

    unfolded_class: type

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self._modules.values():
            x = layer(x)
        return x


def fold(conv: nn.Module, norm: nn.Module, filters: Array, bias: Array) -> None:
    """`filters` and `bias` have the norm worked in."""
    conv.weight.data.copy_(torch.tensor(filters))
    if conv.bias is None:
        conv.bias, conv.has_folded_bias = nn.Parameter(conv.weight.new_empty(bias.shape)), True
    conv.bias.data.copy_(torch.tensor(bias))
    norm.unfolded_class, norm.__class__ = type(norm), _FoldedNorm


def unfold(network: nn.Module) -> None:
    """The convolutions then need their own weights again."""
    for layer in network.modules():
        if isinstance(layer, _FoldedNorm):
            layer.__class__ = layer.unfolded_class
        elif vars(layer).pop("has_folded_bias", False):
            layer.bias = None
