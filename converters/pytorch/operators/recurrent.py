"""Recurrent layers, on the fused kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samegraph.graph.model import TensorType

from ..table import OPERATORS

_GATE_ORDERS = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}
"""The indices of ONNX's gates, in PyTorch's order."""


def kernel_weights(
    op: str, weights: Sequence[Any], shape: Sequence[int], join: Callable[[list[Any]], Any]
) -> list[Any]:
    """ONNX's W, R and B as the kernels take them: four for each direction. `shape` is Y's."""
    _, directions, _, hidden = shape
    w, r, b = weights
    order = _GATE_ORDERS[op]
    rows = len(order) * hidden
    return [
        join([whole[gate * hidden : (gate + 1) * hidden] for gate in order])
        for way in range(directions)
        for whole in (w[way], r[way], b[way, :rows], b[way, rows:])
    ]


@OPERATORS.register("Recurrent")
def recurrent(
    x: Tensor,
    *rest: Tensor,
    op: str,
    trains: bool,
    types: list[TensorType],
    activation: str = "Tanh",
    cell: bool = False,
    **_: Any,
) -> Any:
    """`rest` is the kernel's weights, and then the first states."""
    steps, directions, batch, hidden = types[-1].shape
    weights, states = list(rest[: 4 * directions]), rest[4 * directions :]
    kernel = getattr(torch, (f"rnn_{activation}" if op == "RNN" else op).lower())
    state = states if op == "LSTM" else states[0]
    made = kernel(x, state, weights, True, 1, 0.0, trains, directions == 2, False)
    sequence = made[0].reshape(steps, batch, directions, hidden).transpose(1, 2)
    return (sequence, made[-1]) if cell else sequence


def _from_onnx(op: str) -> Callable[..., Any]:
    def layer(x: Tensor, *rest: Tensor, types: list[TensorType], **attributes: Any) -> Any:
        weights = kernel_weights(op, rest[:3], types[-1].shape, torch.cat)
        return recurrent(x, *weights, *rest[3:], op=op, trains=True, types=types, **attributes)

    return layer


OPERATORS.register("RNN")(_from_onnx("RNN"))
OPERATORS.register("GRU", when=lambda *_, linear_before_reset: linear_before_reset)(
    _from_onnx("GRU")
)
OPERATORS.register("LSTM")(_from_onnx("LSTM"))
