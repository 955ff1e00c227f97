"""The CIFAR-10 networks of arXiv 1512.03385 and 1603.05027 (ResNet) and 1608.06993 (DenseNet)."""

import torch
from torch import nn
from torch.nn import functional

from samegraph.graph.shapes import Shape

from .stack import Stack, slid


def _shortcut(x: torch.Tensor, added: int) -> torch.Tensor:
    """The paper's option A: a shortcut that adds channels skips pixels and pads with zeros."""
    if not added:
        return x
    return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, added // 2, added // 2))


class Residual(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.added = filters - channels
        self.conv1 = nn.Conv2d(channels, filters, 3, 2 if self.added else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(filters)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(filters)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (y + _shortcut(x, self.added)).relu_()


class PreActivation(nn.Module):
    """The block of ResNet v2, with batch norm and ReLU before each convolution."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.added = filters - channels
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, filters, 3, 2 if self.added else 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(filters)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.conv1(self.bn1(x).relu_())
        return self.conv2(self.bn2(y).relu_()) + _shortcut(x, self.added)


def resnet(shape: Shape, classes: int, depth: int) -> nn.Module:
    return _head(_residual_stages(shape, depth, Residual), classes)


def resnet_v2(shape: Shape, classes: int, depth: int) -> nn.Module:
    net = _residual_stages(shape, depth, PreActivation)
    return _head(net.then("bn", nn.BatchNorm2d(net.shape[0])).relu(), classes)


def _residual_stages(shape: Shape, depth: int, block: type[nn.Module]) -> Stack:
    net = _stem(shape).then("bn", nn.BatchNorm2d(16)).relu()
    for filters in (16, 32, 64):
        for _ in range((depth - 2) // 6):
            channels, *sides = net.shape
            made = (filters, *slid(tuple(sides), 1, filters // channels))
            net.then("block", block(channels, filters), made)
    return net


class Dense(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels)
        self.conv = nn.Conv2d(channels, growth, 3, 1, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.conv(self.bn(x).relu_())], dim=1)


def densenet(shape: Shape, classes: int, depth: int, growth: int = 12) -> nn.Module:
    """A DenseNet with neither bottlenecks nor compression."""
    net = _stem(shape)
    for block in range(3):
        for _ in range((depth - 4) // 3):
            net.then("layer", Dense(net.shape[0], growth), (net.shape[0] + growth, *net.shape[1:]))
        channels = net.shape[0]
        net.then("bn", nn.BatchNorm2d(channels)).relu()
        if block < 2:
            net.then("conv", nn.Conv2d(channels, channels, 1, bias=False))
            net.then("pool", nn.AvgPool2d(2), (channels, *slid(net.shape[1:], 2, 2)))
    return _head(net, classes)


def _stem(shape: Shape) -> Stack:
    return Stack(shape).then("conv", nn.Conv2d(shape[0], 16, 3, 1, 1, bias=False), (16, *shape[1:]))


def _head(net: Stack, classes: int) -> nn.Module:
    return net.then("pool", nn.AdaptiveAvgPool2d(1), (net.shape[0], 1, 1)).dense(classes)
