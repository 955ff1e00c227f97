"""Networks that are one plain stack of layers."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from samegraph.graph.shapes import Shape

from .stack import Stack

_VGG16 = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def lenet(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape).conv(20, 5).pool(2).conv(50, 5).pool(2).dense(500)
    # Layer names are part of the graph's hash, and stored results call this one `relu`.
    layers = net.relu().dense(classes).named_children()
    return nn.Sequential(OrderedDict((name.replace("relu1", "relu"), it) for name, it in layers))


def mlp_small(shape: Shape, classes: int) -> nn.Module:
    return Stack(shape).dense(512).relu().dense(512).relu().dense(512).relu().dense(classes)


def overfeat(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape).conv(96, 11, 4).relu().pool(2).conv(256, 5).relu().pool(2)
    for filters in (512, 1024, 1024):
        net.conv(filters, 3, pad=1).relu()
    return net.pool(2).dense(3072).relu().dense(4096).relu().dense(classes)


def alexnet_caffe(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape).conv(96, 11, 4).relu().lrn().pool(3, 2)
    net.conv(256, 5, pad=2, groups=2).relu().lrn().pool(3, 2)
    for filters, groups in ((384, 1), (384, 2), (256, 2)):
        net.conv(filters, 3, pad=1, groups=groups).relu()
    return _alexnet_head(net.pool(3, 2), classes)


def dl4j_alexnet(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape).conv(64, 11, 4, 2).relu().pool(3, 2, 1)
    net.conv(192, 5, 2, 2).relu().pool(3, 2, rounds_up=True)
    for filters in (384, 256, 256):
        net.conv(filters, 3, pad=1).relu()
    return _alexnet_head(net.pool(3, 7), classes)


def _alexnet_head(net: Stack, classes: int) -> nn.Module:
    return net.dense(4096).relu().dropout(0.5).dense(4096).relu().dropout(0.5).dense(classes)


def dl4j_vgg16(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape)
    for filters, count in _VGG16:
        for _ in range(count):
            net.conv(filters, 3, pad=1).relu()
        net.pool(2)
    return net.dense(classes)


def simplecnn(shape: Shape, classes: int) -> nn.Module:
    return Stack(shape).conv(16, 1).pool(1, 2).dense(classes)


def mnist_deep(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape).conv(32, 5, pad=2).relu().pool(2).conv(64, 5, pad=2).relu().pool(2)
    return net.dense(1024).relu().dropout(0.5).dense(classes)


def mnist_mlp(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape).dense(512).relu().dropout(0.2)
    return net.dense(512).relu().dropout(0.2).dense(classes)


def mnist_cnn(shape: Shape, classes: int) -> nn.Module:
    return _mnist_head(_mnist_features(shape), classes)


def mnist_transfer_cnn(shape: Shape, classes: int) -> nn.Module:
    """`mnist_cnn` with its convolutions frozen."""
    features = _mnist_features(shape).requires_grad_(False)
    head = _mnist_head(Stack(features.shape), classes)
    return nn.Sequential(OrderedDict(frozen=features, head=head))


def _mnist_features(shape: Shape) -> Stack:
    return Stack(shape).conv(32, 3).relu().conv(32, 3).relu().pool(2).dropout(0.25)


def _mnist_head(net: Stack, classes: int) -> nn.Module:
    return net.dense(128).relu().dropout(0.5).dense(classes)


def cifar10_cnn(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape)
    for filters in (32, 64):
        net.conv(filters, 3, pad=1).relu().conv(filters, 3).relu().pool(2).dropout(0.25)
    return net.dense(512).relu().dropout(0.5).dense(classes)


def reuters_mlp(shape: Shape, classes: int) -> nn.Module:
    return Stack(shape).dense(512).relu().dropout(0.5).dense(classes)


class Antirectifier(nn.Module):
    """Centres and normalises the features, and joins their positive and negative parts."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.normalize(x - x.mean(1, keepdim=True))
        return torch.cat([x.relu(), (-x).relu()], dim=1)


def antirectifier(shape: Shape, classes: int) -> nn.Module:
    net = Stack(shape)
    for _ in range(2):
        net.dense(256).then("antirectifier", Antirectifier(), (512,)).dropout(0.1)
    return net.dense(classes)


def trivial(shape: Shape, classes: int) -> nn.Module:
    """A network with almost no work for each pixel, which shows a framework's overhead."""
    return Stack(shape).dense(1).relu().dense(4096).relu().dense(classes)
