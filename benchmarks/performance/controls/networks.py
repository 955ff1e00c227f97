"""The transformer of the comparison, which the zoo lacks."""

import torch
from torch import nn

WIDTH, HEADS, HIDDEN, LAYERS, TOKENS, CLASSES = 256, 4, 1024, 4, 128, 10


class _Encoder(nn.Module):
    """Post-norm, with exact GELU and no dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0, "gelu", batch_first=True)
                for _ in range(LAYERS)
            )
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(tokens).mean(1))


def transformer() -> tuple[nn.Module, torch.Tensor]:
    return _Encoder(), torch.randn(8, TOKENS, WIDTH)
