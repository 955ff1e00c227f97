"""GoogLeNet as convnet-benchmarks times it: no auxiliary heads, LRN or batch norm."""

import torch
from torch import nn

from samegraph.graph.shapes import Shape

# Widths: 1x1, 3x3 reduction, 3x3, 5x5 reduction, 5x5, pool projection.
_STAGES = {
    3: {"a": (64, 96, 128, 16, 32, 32), "b": (128, 128, 192, 32, 96, 64)},
    4: {
        "a": (192, 96, 208, 16, 48, 64),
        "b": (160, 112, 224, 24, 64, 64),
        "c": (128, 128, 256, 24, 64, 64),
        "d": (112, 144, 288, 32, 64, 64),
        "e": (256, 160, 320, 32, 128, 128),
    },
    5: {"a": (256, 160, 320, 32, 128, 128), "b": (384, 192, 384, 48, 128, 128)},
}


class ConvRelu(nn.Conv2d):
    def __init__(self, channels: int, filters: int, kernel: int, stride: int = 1) -> None:
        super().__init__(channels, filters, kernel, stride, padding=kernel // 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).relu_()


class Inception(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        wide1, reduce3, wide3, reduce5, wide5, projection = widths
        self.conv1x1 = ConvRelu(channels, wide1, 1)
        self.reduce3x3 = ConvRelu(channels, reduce3, 1)
        self.conv3x3 = ConvRelu(reduce3, wide3, 3)
        self.reduce5x5 = ConvRelu(channels, reduce5, 1)
        self.conv5x5 = ConvRelu(reduce5, wide5, 5)
        self.pool = nn.MaxPool2d(3, 1, 1)
        self.projection = ConvRelu(channels, projection, 1)
        self.out_channels = wide1 + wide3 + wide5 + projection

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branches = [
            self.conv1x1(x),
            self.conv3x3(self.reduce3x3(x)),
            self.conv5x5(self.reduce5x5(x)),
            self.projection(self.pool(x)),
        ]
        return torch.cat(branches, dim=1)


class GoogLeNet(nn.Sequential):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.conv1 = ConvRelu(shape[0], 64, 7, stride=2)
        self.pool1 = nn.MaxPool2d(3, 2, 1)
        self.reduce2 = ConvRelu(64, 64, 1)
        self.conv2 = ConvRelu(64, 192, 3)
        channels = 192
        for stage, modules in _STAGES.items():
            self.add_module(f"pool{stage - 1}", nn.MaxPool2d(3, 2, 1))
            for letter, widths in modules.items():
                inception = Inception(channels, widths)
                self.add_module(f"inception{stage}{letter}", inception)
                channels = inception.out_channels
        self.pool5 = nn.AvgPool2d(tuple(-(-side // 32) for side in shape[1:]))
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(channels, classes)
