"""A U-Net (arXiv 1505.04597) of a quarter of the width, padded, and with batch norm."""

import torch
from torch import nn
from torch.nn import functional

from samegraph.errors import BadModel
from samegraph.graph.shapes import Shape

_WIDTHS = (16, 32, 64, 128, 256)


def _twice(channels: int, filters: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given in (channels, filters):
        conv = nn.Conv2d(given, filters, 3, 1, 1, bias=False)
        layers += [conv, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        if any(side % (unit := 2 ** (len(_WIDTHS) - 1)) for side in shape[1:]):
            raise BadModel(f"its input's height and width must be multiples of {unit}")
        self.down = nn.ModuleList(map(_twice, (shape[0], *_WIDTHS), _WIDTHS))
        rising = _WIDTHS[-2::-1]
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in rising)
        self.merge = nn.ModuleList(_twice(2 * width, width) for width in rising)
        self.head = nn.Conv2d(_WIDTHS[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.down[0](x)]
        for block in self.down[1:]:
            levels.append(block(functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], dim=1))
        return self.head(x)
