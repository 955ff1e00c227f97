"""Networks that read an image or a spectrogram as text, and are trained with the CTC loss."""

import torch
from torch import nn

from samegraph.graph.shapes import Shape

from .stack import Stack

_SPEECH_FILTERS, _SPEECH_WIDTH = 32, 800


def _as_steps(images: torch.Tensor) -> torch.Tensor:
    """Make each row of the images one time step, with all its channels as features."""
    return images.transpose(1, 2).flatten(2)


class ImageOcr(nn.Module):
    """Reads a line of text that runs along the first of the image's two sides."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.features = Stack(shape)
        for _ in range(2):
            self.features.conv(16, 3, pad=1).relu().pool(2)
        channels, _, height = self.features.shape
        self.fc1 = nn.Linear(channels * height, 32)
        self.gru1 = nn.GRU(32, 512, batch_first=True, bidirectional=True)
        self.gru2 = nn.GRU(512, 512, batch_first=True, bidirectional=True)
        self.fc2 = nn.Linear(1024, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        steps = self.fc1(_as_steps(self.features(images))).relu()
        forwards, backwards = self.gru1(steps)[0].chunk(2, dim=2)
        return self.fc2(self.gru2(forwards + backwards)[0])


class StepNorm(nn.Module):
    """Batch norm of each feature, over the batch and the time steps."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(features)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return self.bn(steps.reshape(-1, steps.shape[2], 1, 1)).reshape(steps.shape)


class DeepSpeech2(nn.Module):
    """Deep Speech 2 (arXiv 1512.02595), on spectrograms of frames x frequencies."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, _SPEECH_FILTERS, (41, 11), (2, 2), (20, 5), bias=False),
            nn.ReLU6(),
            nn.BatchNorm2d(_SPEECH_FILTERS),
            nn.Conv2d(_SPEECH_FILTERS, _SPEECH_FILTERS, (21, 11), (2, 1), (10, 5), bias=False),
            nn.ReLU6(),
            nn.BatchNorm2d(_SPEECH_FILTERS),
        )
        frequencies = (shape[1] + 1) // 2
        widths = [_SPEECH_FILTERS * frequencies] + [2 * _SPEECH_WIDTH] * 4
        self.lstms = nn.ModuleList(
            nn.LSTM(width, _SPEECH_WIDTH, batch_first=True, bidirectional=True) for width in widths
        )
        self.norms = nn.ModuleList(StepNorm(2 * _SPEECH_WIDTH) for _ in widths)
        self.fc = nn.Linear(2 * _SPEECH_WIDTH, classes)

    def forward(self, spectrograms: torch.Tensor) -> torch.Tensor:
        steps = _as_steps(self.features(spectrograms[:, None]))
        for lstm, norm in zip(self.lstms, self.norms, strict=True):
            steps = norm(lstm(steps)[0])
        return self.fc(steps)
