"""Recurrent layers, on the fused kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .table import OPERATORS


def _run(
    kernel: Callable[..., Any], order: Ints, x: Tensor, weights: Any, state: Any, result: TensorType
) -> tuple[Tensor, Any]:
    """`order` lists ONNX's gates as PyTorch keeps them. Gives the sequence and the last state."""
    (steps, directions, batch, hidden), (w, r, b) = result.shape, weights
    rows = len(order) * hidden
    parameters = [
        torch.cat([whole[gate * hidden : (gate + 1) * hidden] for gate in order])
        for way in range(directions)
        for whole in (w[way], r[way], b[way, :rows], b[way, rows:])
    ]
    made = kernel(x, state, parameters, True, 1, 0.0, True, directions == 2, False)
    return made[0].reshape(steps, batch, directions, hidden).transpose(1, 2), made[-1]


@OPERATORS.register("RNN")
def rnn(x: Tensor, *rest: Tensor, activation: str, types: list[TensorType]) -> Tensor:
    kernel = torch.rnn_relu if activation == "Relu" else torch.rnn_tanh
    return _run(kernel, [0], x, rest[:3], rest[3], types[-1])[0]


@OPERATORS.register("GRU", when=lambda *_, linear_before_reset: linear_before_reset)
def gru(x: Tensor, *rest: Tensor, linear_before_reset: bool, types: list[TensorType]) -> Tensor:
    return _run(torch.gru, [1, 0, 2], x, rest[:3], rest[3], types[-1])[0]


@OPERATORS.register("LSTM")
def lstm(x: Tensor, *rest: Tensor, cell: bool, types: list[TensorType]) -> Any:
    sequence, last_cell = _run(torch.lstm, [0, 2, 3, 1], x, rest[:3], rest[3:], types[-1])
    return (sequence, last_cell) if cell else sequence
