"""Networks that learn a code for an image rather than its class."""

import math

import torch
from torch import nn

from samegraph.errors import BadModel
from samegraph.graph.shapes import Shape

from .stack import Stack, slid

_LATENT = 2
_UNDER_THE_ROOT = 2.0**-20  # equal codes would have no gradient


class Siamese(nn.Module):
    """Gives the distance between two images."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.tower = Stack(shape).dense(128).relu().dense(128).relu().dense(128).relu()

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        apart = self.tower(first) - self.tower(second)
        return ((apart * apart).sum(1) + _UNDER_THE_ROOT).sqrt()


class Autoencoder(nn.Module):
    """Gives the pixels' logits, and the mean and log variance of the code."""

    def __init__(self, encoder: Stack, decoder: Stack) -> None:
        super().__init__()
        self.encoder = encoder
        self.mean, self.log_variance = (nn.Linear(encoder.shape[0], _LATENT) for _ in range(2))
        self.decoder = decoder

    def forward(self, x: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, ...]:
        hidden = self.encoder(x)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        return self.decoder(mean + (log_variance / 2).exp() * noise), mean, log_variance


def vae(shape: Shape, classes: int) -> nn.Module:
    decoder = Stack((_LATENT,)).dense(256).relu().dense(math.prod(shape))
    return Autoencoder(Stack(shape).dense(256).relu(), decoder)


def vae_deconv(shape: Shape, classes: int) -> nn.Module:
    channels, height, width = shape
    if height % 2 or width % 2:
        raise BadModel("its input must have an even height and width")
    encoder = Stack(shape).then(
        "pad", nn.ZeroPad2d((0, 1, 0, 1)), (channels, height + 1, width + 1)
    )
    encoder.conv(channels, 2).relu().conv(64, 2, 2).relu()
    encoder.conv(64, 3, pad=1).relu().conv(64, 3, pad=1).relu().dense(128).relu()
    grid = (64, *slid(shape[1:], 2, 2))
    decoder = Stack((_LATENT,)).dense(128).relu().dense(math.prod(grid)).relu()
    decoder.then("unflatten", nn.Unflatten(1, grid), grid)
    for _ in range(2):
        decoder.then("deconv", nn.ConvTranspose2d(64, 64, 3, 1, 1)).relu()
    decoder.then("deconv", nn.ConvTranspose2d(64, 64, 3, 2), (64, height + 1, width + 1)).relu()
    return Autoencoder(encoder, decoder.conv(channels, 2))
