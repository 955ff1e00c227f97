"""Users' modules that are hard to deploy. Only workers import this file."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional


class _NormThenTanh(nn.BatchNorm2d):
    """As in timm, with its activation inside."""

    def __init__(self, channels):
        super().__init__(channels)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(x))


class _NormThenSine(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).sin()


class _Images(nn.Module):
    """Three norms. The last cannot be folded, since its convolution is read twice."""

    def __init__(self, second_norm):
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.second, self.second_norm = nn.Conv2d(8, 8, 3), second_norm
        self.third, self.third_norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 5)
        for norm in (self.first_norm, self.second_norm, self.third_norm):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        x = self.first_norm(self.first(x.mul_(2))).relu_()
        x = self.third(self.second_norm(self.second(x)))
        x = (self.third_norm(x) + x).mean((2, 3)).reshape(-1, self.first_norm.num_features)
        return self.head(x)


def _images(second_norm):
    return _Images(second_norm), {"x": torch.randn(2, 3, 8, 8)}


@cache
def foldable():
    """The same module each time, as from a project that keeps one."""
    return _images(_NormThenTanh(8))


def unfoldable():
    return _images(_NormThenSine(8))


class _Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.layer(self.gru(self.lstm(x)[0] + x)[0] + x)
        heads = x.unflatten(2, (2, 8)).transpose(1, 2)
        x = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.head(x.transpose(1, 2).flatten(2).mean(1))


def sequences():
    return _Sequences(), {"x": torch.randn(2, 6, 16)}
