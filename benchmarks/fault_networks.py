"""The two sequence models that the fault benchmark plants faults in."""

import torch
from torch import nn

_WORDS, _TOKENS = 1000, 32


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(_WORDS, 128), nn.Linear(256, 10)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(_WORDS, 256), nn.Linear(256, 10)
        self.positions = nn.Parameter(torch.randn(_TOKENS, 256))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(256, 4, 1024, 0, "gelu", batch_first=True)
                for _ in range(4)
            )
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens) + self.positions).mean(1))


def lstm() -> tuple[nn.Module, torch.Tensor]:
    return _Recurrent(), torch.zeros(2, _TOKENS, dtype=torch.int64)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    network = _Transformer()
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):  # attention's start at zero, and dropping those is no fault
            nn.init.normal_(parameter, std=0.1)
    return network, torch.zeros(2, _TOKENS, dtype=torch.int64)
