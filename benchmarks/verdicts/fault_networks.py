"""The networks, beside the zoo's, that the fault benchmark plants faults in."""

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


class _Uneven(nn.Module):
    """Layers whose results hold large values beside small ones."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.dense = nn.Conv2d(8, 16, 3), nn.Linear(32, 16)
        with torch.no_grad():
            self.conv.weight[:12] *= 1e7
            self.dense.weight[:12] *= 1e7
        self.register_buffer("loudness", torch.tensor([[1e7], [1.0]]))

    def forward(
        self, image: torch.Tensor, hidden: torch.Tensor, legal: torch.Tensor, mask: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        boxes = hidden[:, :4].abs().exp() / 1e-6
        return (
            self.conv(image),
            self.dense(hidden),
            torch.where(legal, hidden, -1e9),
            hidden + mask,
            torch.cat([boxes, hidden.sigmoid()], 1),
            hidden * self.loudness,
        )


class _Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.body, self.uneven = nn.Conv2d(3, 8, 3), nn.Linear(8, 32), _Uneven()

    def forward(self, image: torch.Tensor, legal: torch.Tensor) -> tuple[torch.Tensor, ...]:
        image = self.stem(image).relu()
        hidden = self.body(image.amax((2, 3)))
        made: tuple[torch.Tensor, ...] = self.uneven(image, hidden, legal, (~legal) * -1e9)
        return made


def uneven() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    return _Policy(), (torch.randn(2, 3, 16, 16), torch.rand(2, 32) < 0.3)


def lstm() -> tuple[nn.Module, torch.Tensor]:
    return _Recurrent(), torch.zeros(2, _TOKENS, dtype=torch.int64)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    network = _Transformer()
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):  # attention's start at zero, and dropping those is no fault
            nn.init.normal_(parameter, std=0.1)
    return network, torch.zeros(2, _TOKENS, dtype=torch.int64)
