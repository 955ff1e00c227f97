"""Recurrent networks, and the others that read a sequence of tokens without attention."""

import torch
from torch import nn

from samegraph.graph.shapes import Shape

from .layers import ReluRnn

_WORDS = 20_000
_SUM_DIGITS = 4


class SmallRnn(nn.Module):
    def __init__(self, shape: Shape, classes: int, kind: str = "lstm") -> None:
        super().__init__()
        self.kind = kind
        self.add_module(kind, getattr(nn, kind.upper())(shape[1], 256, 2, batch_first=True))
        self.fc = nn.Linear(256, classes)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return self.fc(getattr(self, self.kind)(steps)[0])


class ImdbLstm(nn.Module):
    def __init__(self, shape: Shape, classes: int, directions: int = 1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WORDS, 128)
        self.lstm = nn.LSTM(128, 128 // directions, batch_first=True, bidirectional=directions > 1)
        self.fc = nn.Linear(128, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        _, (last, _) = self.lstm(self.embedding(tokens))
        return self.fc(last.transpose(0, 1).flatten(1))


class ImdbCnn(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(5000, 50)
        self.conv = nn.Conv1d(50, 250, 3)
        self.fc1, self.fc2 = nn.Linear(250, 250), nn.Linear(250, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        strongest = self.conv(self.embedding(tokens).transpose(1, 2)).relu_().amax(2)
        return self.fc2(self.fc1(strongest).relu_())


class ImdbCnnLstm(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WORDS, 128)
        self.dropout = nn.Dropout(0.25)
        self.conv = nn.Conv1d(128, 64, 5)
        self.pool = nn.MaxPool1d(4)
        self.lstm = nn.LSTM(64, 70, batch_first=True)
        self.fc = nn.Linear(70, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        words = self.dropout(self.embedding(tokens)).transpose(1, 2)
        _, (last, _) = self.lstm(self.pool(self.conv(words).relu_()).transpose(1, 2))
        return self.fc(last[0])


class FrozenEmbeddingCnn(nn.Module):
    """Classifies a text by convolutions over word vectors that are not trained."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.frozen = nn.Embedding(_WORDS, 100).requires_grad_(False)
        self.conv1 = nn.Conv1d(100, 128, 5)
        self.conv2 = nn.Conv1d(128, 128, 5)
        self.conv3 = nn.Conv1d(128, 128, 5)
        self.pool = nn.MaxPool1d(5)
        self.fc1 = nn.Linear(128, 128)
        self.fc2 = nn.Linear(128, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.frozen(tokens).transpose(1, 2)
        x = self.pool(self.conv1(x).relu_())
        x = self.pool(self.conv2(x).relu_())
        strongest = self.conv3(x).relu_().amax(2)
        return self.fc2(self.fc1(strongest).relu_())


class FastText(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.embedding, self.fc = nn.Embedding(_WORDS, 50), nn.Linear(50, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.fc(self.embedding(tokens).mean(1))


class Irnn(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.rnn, self.fc = ReluRnn(shape[1], 100), nn.Linear(100, classes)

    def adjust_weights(self) -> None:
        """Initialise to the identity (arXiv 1504.00941). With other weights it forgets all."""
        nn.init.eye_(self.rnn.weight_hh_l0)
        self.rnn.weight_ih_l0.mul_(2.0**-4)
        for bias in (self.rnn.bias_ih_l0, self.rnn.bias_hh_l0):
            bias.mul_(2.0**-10)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return self.fc(self.rnn(steps))


class HierarchicalRnn(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.pixels = nn.LSTM(1, 128, batch_first=True)
        self.rows = nn.LSTM(128, 128, batch_first=True)
        self.fc = nn.Linear(128, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        _, height, width = images.shape
        rows = self.pixels(images.reshape(-1, width, 1))[1][0].reshape(-1, height, 128)
        return self.fc(self.rows(rows)[1][0][0])


class AdditionRnn(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.encoder = nn.LSTM(shape[1], 128, batch_first=True)
        self.decoder = nn.LSTM(128, 128, batch_first=True)
        self.fc = nn.Linear(128, classes)

    def forward(self, question: torch.Tensor) -> torch.Tensor:
        meaning = self.encoder(question)[1][0].transpose(0, 1)
        return self.fc(self.decoder(meaning.expand(-1, _SUM_DIGITS, -1))[0])


class NextCharacter(nn.Module):
    """Predicts the character that follows a sequence of one-hot characters."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(shape[1], 128, batch_first=True)
        self.fc = nn.Linear(128, classes)

    def forward(self, characters: torch.Tensor) -> torch.Tensor:
        _, (last, _) = self.lstm(characters)
        return self.fc(last[0])


class StatefulLstm(nn.Module):
    """Predicts a series' next value. It takes both layers' states, and returns their new ones."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(shape[1], 50, 2, batch_first=True)
        self.fc = nn.Linear(50, 1)

    def forward(
        self, steps: torch.Tensor, hidden: torch.Tensor, cell: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        # PyTorch wants the layers on the first axis, and the zoo's tensors have the batch there.
        states = hidden.transpose(0, 1).contiguous(), cell.transpose(0, 1).contiguous()
        _, (hidden, cell) = self.lstm(steps, states)
        return self.fc(hidden[1]), hidden.transpose(0, 1), cell.transpose(0, 1)
