"""Networks that give a face a 128-wide embedding of unit length, with a classifier on that."""

import torch
from torch import nn
from torch.nn import functional

from samegraph.graph.shapes import Shape

from .layers import LocalResponseNorm

_EMBEDDING = 128
_UNDER_THE_ROOT = 2.0**-20  # a window of zeros would have no gradient
_RESIDUAL_SCALE = 0.125  # the paper asks for 0.1 to 0.3, and this one is exact in float32
# Widths: 1x1, 3x3 reduction, 3x3, 5x5 reduction, 5x5, pool projection; and the kind of pool.
_NN4 = {
    "3a": (64, 96, 128, 16, 32, 32, "max"),
    "3b": (64, 96, 128, 32, 64, 64, "l2"),
    "3c": (0, 128, 256, 32, 64, 0, "max"),
    "4a": (256, 96, 192, 32, 64, 128, "l2"),
    "4b": (224, 112, 224, 32, 64, 128, "l2"),
    "4c": (192, 128, 256, 32, 64, 128, "l2"),
    "4d": (160, 144, 288, 32, 64, 128, "l2"),
    "4e": (0, 160, 256, 64, 128, 0, "max"),
    "5a": (384, 192, 384, 0, 0, 128, "l2"),
    "5b": (384, 192, 384, 0, 0, 128, "max"),
}


class Branches(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


class L2Pool(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (9 * functional.avg_pool2d(x * x, 3, 1, 1) + _UNDER_THE_ROOT).sqrt()


class UnitLength(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / ((x * x).sum(1, keepdim=True) + _UNDER_THE_ROOT).sqrt()


def _add_head(net: nn.Sequential, channels: int, classes: int, dropout: float = 0) -> nn.Module:
    net.add_module("average", nn.AdaptiveAvgPool2d(1))
    net.add_module("flatten", nn.Flatten())
    if dropout:
        net.add_module("dropout", nn.Dropout(dropout))
    net.add_module("embedding", nn.Linear(channels, _EMBEDDING))
    net.add_module("unit", UnitLength())
    net.add_module("fc", nn.Linear(_EMBEDDING, classes))
    return net


def _conv(channels: int, filters: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, filters, kernel, stride, kernel // 2), nn.ReLU(inplace=True)]


def facenet_nn4(shape: Shape, classes: int) -> nn.Module:
    """arXiv 1503.03832: table 2, without the 5x5 convolutions of its last two modules."""
    net, channels = nn.Sequential(), 192
    first = *_conv(shape[0], 64, 7, 2), nn.MaxPool2d(3, 2, 1), LocalResponseNorm(5)
    second = *_conv(64, 64, 1), *_conv(64, 192, 3), LocalResponseNorm(5), nn.MaxPool2d(3, 2, 1)
    net.add_module("stem", nn.Sequential(*first, *second))
    for name, (wide1, reduce3, wide3, reduce5, wide5, projection, kind) in _NN4.items():
        stride = 1 if wide1 else 2
        branches = [_conv(channels, wide1, 1)] if wide1 else []
        for reduced, wide, kernel in ((reduce3, wide3, 3), (reduce5, wide5, 5)):
            if wide:
                branches.append(_conv(channels, reduced, 1) + _conv(reduced, wide, kernel, stride))
        pool = L2Pool() if kind == "l2" else nn.MaxPool2d(3, stride, 1)
        branches.append([pool, *(_conv(channels, projection, 1) if projection else ())])
        net.add_module(f"inception{name}", Branches(nn.Sequential(*each) for each in branches))
        channels = wide1 + wide3 + wide5 + (projection or channels)
    return _add_head(net, channels, classes)


_Unit = tuple[int, int | tuple[int, int], int, str]
"""Filters, kernel, stride and padding."""


def _units(channels: int, *units: _Unit) -> nn.Sequential:
    layers: list[nn.Module] = []
    for filters, kernel, stride, padding in units:
        sides = (kernel, kernel) if isinstance(kernel, int) else kernel
        pads = tuple(side // 2 * (padding == "same") for side in sides)
        conv = nn.Conv2d(channels, filters, kernel, stride, pads, bias=False)
        layers += [conv, nn.BatchNorm2d(filters, eps=1e-3), nn.ReLU(inplace=True)]
        channels = filters
    return nn.Sequential(*layers)


def _same(filters: int, kernel: int | tuple[int, int] = 1) -> _Unit:
    return filters, kernel, 1, "same"


def _halving(filters: int) -> _Unit:
    return filters, 3, 2, "valid"


class InceptionResidual(nn.Module):
    def __init__(self, channels: int, width: int, *kernels: tuple[int | tuple[int, int], ...]):
        """Each branch is a 1x1 convolution, and then one for each of its kernels."""
        super().__init__()
        self.branches = Branches(
            _units(channels, *(_same(width, kernel) for kernel in (1, *each))) for each in kernels
        )
        self.expand = nn.Conv2d(width * len(kernels), channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + _RESIDUAL_SCALE * self.expand(self.branches(x))).relu_()


def _reduction(channels: int, *branches: tuple[_Unit, ...]) -> nn.Module:
    return Branches([nn.MaxPool2d(3, 2), *(_units(channels, *each) for each in branches)])


def inception_resnet_v1(shape: Shape, classes: int) -> nn.Module:
    """arXiv 1602.07261, figures 7 and 10 to 15."""
    deep = _same(256), _same(256, 3), _halving(256)
    parts = {
        "stem1": _units(shape[0], _halving(32), (32, 3, 1, "valid"), _same(64, 3)),
        "pool": nn.MaxPool2d(3, 2),
        "stem2": _units(64, _same(80), (192, 3, 1, "valid"), _halving(256)),
        **{f"a{n}": InceptionResidual(256, 32, (), (3,), (3, 3)) for n in range(5)},
        "reduction_a": _reduction(
            256, (_halving(384),), (_same(192), _same(192, 3), _halving(256))
        ),
        **{f"b{n}": InceptionResidual(896, 128, (), ((1, 7), (7, 1))) for n in range(10)},
        "reduction_b": _reduction(896, (deep[0], _halving(384)), (deep[0], deep[2]), deep),
        **{f"c{n}": InceptionResidual(1792, 192, (), ((1, 3), (3, 1))) for n in range(5)},
    }
    net = nn.Sequential()
    for name, part in parts.items():
        net.add_module(name, part)
    return _add_head(net, 1792, classes, dropout=0.2)
