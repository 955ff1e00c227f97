"""Predicts the next frames of a video with convolutional LSTMs (arXiv 1506.04214)."""

import torch
from torch import nn

from samegraph.graph.shapes import Shape

_FILTERS = 40


class ConvLstm(nn.Module):
    """One layer and its batch norm, on videos of batch x frames x channels x height x width.

    ONNX has no such layer, so the export unrolls it over the frames.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.from_input = nn.Conv2d(channels, 4 * _FILTERS, 3, padding=1)
        self.from_hidden = nn.Conv2d(_FILTERS, 4 * _FILTERS, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(_FILTERS)

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        frames = video.shape[1]
        first, *rest = self.from_input(video.flatten(0, 1)).unflatten(0, (-1, frames)).unbind(1)
        # The states start at zero, so the first frame needs neither them nor its forget gate.
        input_gate, _, candidate, output_gate = first.chunk(4, dim=1)
        cell = input_gate.sigmoid() * candidate.tanh()
        hidden = [output_gate.sigmoid() * cell.tanh()]
        for from_input in rest:
            gates = from_input + self.from_hidden(hidden[-1])
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden.append(output_gate.sigmoid() * cell.tanh())
        return self.bn(torch.stack(hidden, dim=1).flatten(0, 1)).unflatten(0, (-1, frames))


class NextFrames(nn.Module):
    """Gives the logits of each next frame's pixels, in the shape of the input."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        channels = shape[1]
        self.layers = nn.Sequential(*map(ConvLstm, (channels, _FILTERS, _FILTERS, _FILTERS)))
        self.head = nn.Conv3d(_FILTERS, channels, (1, 3, 3), padding=(0, 1, 1))

    def output_layers(self) -> list[nn.Module]:
        return [self.head]

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(video).transpose(1, 2)).transpose(1, 2)
