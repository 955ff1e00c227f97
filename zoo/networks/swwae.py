"""A stacked what-where autoencoder (arXiv 1506.02351) of residual blocks."""

import torch
from torch import nn
from torch.nn import functional

from samegraph.errors import BadModel
from samegraph.graph.shapes import Shape

from .stack import Stack

_WIDTHS = (8, 16, 32, 64, 128)


class Block(nn.Module):
    """A convolution that sets the width, and then a residual pair with pre-activation."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=1)
        self.residual = Stack((filters, 1, 1))
        for _ in range(2):
            self.residual.then("bn", nn.BatchNorm2d(filters)).relu().conv(filters, 3, pad=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.conv(x)
        return x + self.residual(x)


def _doubled(x: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(x, scale_factor=2)


class WhatWhereAutoencoder(nn.Module):
    """Reconstructs an image. The decoder unpools each value to where the encoder's maximum was."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        if any(side % (unit := 2 ** len(_WIDTHS)) for side in shape[1:]):
            raise BadModel(f"its input's height and width must be multiples of {unit}")
        widths = (shape[0], *_WIDTHS)
        self.encoder = nn.ModuleList(map(Block, widths, widths[1:]))
        self.decoder = nn.ModuleList(map(Block, widths[::-1], widths[-2::-1]))

    def output_layers(self) -> list[nn.Module]:
        """None: its outputs are pixels from 0 to 1, not logits."""
        return []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maxima = []
        for block in self.encoder:
            features = block(x)
            x = functional.max_pool2d(features, 2)
            maxima.append(features == _doubled(x))
        for block in self.decoder:
            x = block(_doubled(x) * maxima.pop())
        return (x / 5 + 0.5).clamp(0, 1)  # Keras 1's hard sigmoid
