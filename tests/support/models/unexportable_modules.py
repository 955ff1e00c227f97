"""Modules that `torch.export` cannot capture, or whose export has no canonical graph."""

import torch
from torch import nn


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        if x.sum() > 0:
            return self.layer(x)
        return -self.layer(x)


class Counting(Branching):
    """It branches on the shape of a result that depends on the data."""

    def forward(self, x):
        large = x[x > 2] * 2
        return self.layer(x) if large.shape[0] == 0 else -self.layer(x)


class Traceable(nn.Module):
    """Its Python code reads a weight's value, which is the same for every input."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(48, 5)
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x):
        features = self.body(x).flatten(1)
        return self.head(features * 2 if self.gain > 1 else features)


def branching():
    return Branching(), torch.zeros(2, 4)


def traceable():
    return Traceable(), torch.zeros(2, 2, 6, 6)


def counting():
    return Counting(), torch.zeros(2, 4)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


def noisy():
    return Noisy(4, 4), torch.zeros(2, 4)
