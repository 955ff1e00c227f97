"""A plain stack of layers that knows its shape, so that a network reads like its paper's table."""

import math
from collections import Counter
from typing import Self

from torch import nn

from samegraph.errors import BadModel
from samegraph.graph.shapes import Shape

from .layers import LocalResponseNorm


class Stack(nn.Sequential):
    """Its layers are numbered by kind: conv1, relu1, conv2."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self._counts = shape, Counter[str]()

    def then(self, kind: str, layer: nn.Module, shape: Shape | None = None) -> Self:
        self._counts[kind] += 1
        self.shape = shape or self.shape
        if min(self.shape) < 1:
            raise BadModel(f"the input is too small: {kind}{self._counts[kind]} would be empty")
        self.add_module(f"{kind}{self._counts[kind]}", layer)
        return self

    def conv(
        self, filters: int, kernel: int, stride: int = 1, pad: int = 0, groups: int = 1
    ) -> Self:
        layer = nn.Conv2d(self.shape[0], filters, kernel, stride, pad, groups=groups)
        return self.then("conv", layer, (filters, *slid(self.shape[1:], kernel, stride, pad)))

    def pool(self, kernel: int, stride: int = 0, pad: int = 0, rounds_up: bool = False) -> Self:
        layer = nn.MaxPool2d(kernel, stride := stride or kernel, pad, ceil_mode=rounds_up)
        sides = [side + rounds_up * (stride - 1) for side in self.shape[1:]]
        return self.then("pool", layer, (self.shape[0], *slid(tuple(sides), kernel, stride, pad)))

    def dense(self, width: int) -> Self:
        if len(self.shape) > 1:
            self.add_module("flatten", nn.Flatten())
        return self.then("fc", nn.Linear(math.prod(self.shape), width), (width,))

    def relu(self) -> Self:
        return self.then("relu", nn.ReLU(inplace=True))

    def dropout(self, ratio: float) -> Self:
        return self.then("dropout", nn.Dropout(ratio))

    def lrn(self) -> Self:
        return self.then("norm", LocalResponseNorm(5, 1e-4, 0.75))


def slid(sides: Shape, kernel: int, stride: int = 1, pad: int = 0) -> Shape:
    """The number of positions of a window along each side."""
    return tuple((side + 2 * pad - kernel) // stride + 1 for side in sides)
