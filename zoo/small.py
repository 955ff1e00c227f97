"""Networks that are one plain stack of layers."""

from collections import OrderedDict

import torch
from torch import nn


def lenet() -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(1, 20, 5),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(20, 50, 5),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            fc1=nn.Linear(50 * 4 * 4, 500),
            relu=nn.ReLU(inplace=True),
            fc2=nn.Linear(500, 10),
        )
    )


def mlp_small() -> nn.Module:
    layers = OrderedDict()
    for number, width_in in enumerate((256, 512, 512), start=1):
        layers[f"fc{number}"] = nn.Linear(width_in, 512)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
    layers["fc4"] = nn.Linear(512, 32)
    return nn.Sequential(layers)


class SmallRnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)
        self.fc = nn.Linear(256, 32)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return self.fc(self.lstm(steps)[0])
