"""Networks that answer a question about a story with one word, as in the bAbI tasks.

The classes are the vocabulary of the story and the question too.
"""

import torch
from torch import nn

from samegraph.graph.shapes import Shape


def _embedding(words: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(words, width), nn.Dropout(0.3))


class BabiRnn(nn.Module):
    """Adds the encoded question to each word of the story, and reads the result with an LSTM."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.story = _embedding(classes, 50)
        self.question = _embedding(classes, 50)
        self.question_lstm = nn.LSTM(50, 50, batch_first=True)
        self.lstm = nn.LSTM(50, 50, batch_first=True)
        self.dropout = nn.Dropout(0.3)
        self.fc = nn.Linear(50, classes)

    def forward(self, story: torch.Tensor, question: torch.Tensor) -> torch.Tensor:
        _, (asked, _) = self.question_lstm(self.question(question))
        _, (last, _) = self.lstm(self.story(story) + asked.transpose(0, 1))
        return self.fc(self.dropout(last[0]))


class MemoryNetwork(nn.Module):
    """An end-to-end memory network (arXiv 1503.08895) of one hop, with an LSTM for the answer."""

    def __init__(self, shape: Shape, classes: int, question_length: int) -> None:
        super().__init__()
        self.keys = _embedding(classes, 64)
        self.values = _embedding(classes, question_length)
        self.question = _embedding(classes, 64)
        self.lstm = nn.LSTM(shape[0] + 64, 32, batch_first=True)
        self.dropout = nn.Dropout(0.3)
        self.fc = nn.Linear(32, classes)

    def forward(self, story: torch.Tensor, question: torch.Tensor) -> torch.Tensor:
        asked = self.question(question)
        match = (self.keys(story) @ asked.transpose(1, 2)).softmax(2)
        response = (match + self.values(story)).transpose(1, 2)
        _, (last, _) = self.lstm(torch.cat([response, asked], dim=2))
        return self.fc(self.dropout(last[0]))
