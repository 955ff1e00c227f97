"""Modules that an export gets wrong, or whose `train()` does more than the usual.

Only workers import this file.
"""

import torch
from torch import nn
from torch.nn import functional


class _Net(nn.Module):
    """`body` takes the module and its input."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.body(self, x)


def _dense(body, **layers):
    return _Net(body, a=nn.Linear(16, 32), b=nn.Linear(32, 4), **layers).eval(), torch.randn(4, 16)


def pool_with_divisor():
    pool = nn.AvgPool2d(3, 2, 1, divisor_override=2)
    block = nn.Sequential(nn.Conv2d(3, 4, 1), pool, nn.ReLU())
    return nn.Sequential(block, nn.Conv2d(4, 2, 1)), torch.randn(2, 3, 9, 9)


def scattered_mean():
    index = torch.randint(0, 3, (4, 32))

    def pool(_, x):
        return torch.zeros(4, 32).scatter_reduce(1, index, x, "mean", include_self=False)

    return _dense(lambda net, x: net.b(net.pool(net.a(x))), pool=_Net(pool))


def with_norm():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), torch.randn(2, 3, 4, 4)


def plain():
    return _dense(lambda net, x: net.b(net.a(x).relu()))


def auxiliary_head():
    def body(net, x):
        hidden = functional.dropout(net.a(x).relu(), 0.5, net.training)
        return (net.b(hidden), net.aux(hidden)) if net.training else net.b(hidden)

    return _dense(body, aux=nn.Linear(32, 4))


def stochastic_depth():
    def body(net, x):
        hidden = net.a(x)
        branch = net.drop(net.branch(hidden)[..., None, None]).flatten(1)
        if net.training:
            branch = branch * branch.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8)
        return net.b(hidden + branch)

    return _dense(body, branch=nn.Linear(32, 32), drop=nn.Dropout2d(0.25))


def inner_dropouts():
    layers = {
        "lstm": nn.LSTM(4, 8, num_layers=2, dropout=0.3, batch_first=True),
        "layer": nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True),
    }
    return _dense(
        lambda net, x: net.b(net.layer(net.lstm(x.reshape(-1, 4, 4))[0]).flatten(1)), **layers
    )


class _FrozenNorm(nn.Module):
    """Takes images of 28 by 28, so that it can be trained on a data set."""

    def __init__(self):
        super().__init__()
        self.conv, self.frozen = nn.Conv2d(1, 4, 7, 7), nn.BatchNorm2d(4)
        self.live, self.head, self.aux = nn.BatchNorm2d(4), nn.Linear(64, 10), nn.Linear(64, 10)
        nn.init.uniform_(self.frozen.running_var, 0.5, 2)

    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()

    def forward(self, x):
        hidden = self.live(self.frozen(self.conv(x)).relu()).flatten(1)
        return (self.head(hidden), self.aux(hidden)) if self.training else self.head(hidden)


def frozen_norm():
    return _FrozenNorm(), torch.randn(4, 1, 28, 28)


def noise_in_training():
    def body(net, x):
        hidden = net.a(x)
        return net.b(hidden + torch.randn_like(hidden) if net.training else hidden)

    return _dense(body)


def straight_through():
    def body(net, x):
        hidden = net.a(x)
        return net.b(hidden + (hidden.tanh() - hidden).detach())

    return _dense(body)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def reversed_gradient():
    return _dense(lambda net, x: net.b(_Reversed.apply(net.a(x))))


def spectral_norm():
    last = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    return _dense(lambda net, x: net.last(net.b(net.a(x))), last=last)


def needs_targets():
    return _dense(lambda net, x: net.missing if net.training else net.b(net.a(x)))
