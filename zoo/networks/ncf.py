"""Neural collaborative filtering (arXiv 1708.05031), at the size of MovieLens 20M."""

import torch
from torch import nn

from samegraph.graph.shapes import Shape

from .stack import Stack

_USERS, _ITEMS = 138_493, 26_744


class Ncf(nn.Module):
    """Scores a user and an item by matrix factorisation and by an MLP, each with its own tables."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.user_factors = nn.Embedding(_USERS, 64)
        self.item_factors = nn.Embedding(_ITEMS, 64)
        self.user_features = nn.Embedding(_USERS, 128)
        self.item_features = nn.Embedding(_ITEMS, 128)
        self.mlp = Stack((256,)).dense(256).relu().dense(128).relu().dense(64).relu()
        self.fc = nn.Linear(128, classes)

    def forward(self, user: torch.Tensor, item: torch.Tensor) -> torch.Tensor:
        factors = self.user_factors(user) * self.item_factors(item)
        features = torch.cat([self.user_features(user), self.item_features(item)], dim=2)
        return self.fc(torch.cat([factors.flatten(1), self.mlp(features.flatten(1))], dim=1))
