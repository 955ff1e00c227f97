"""Recurrent layers."""

from typing import Any

from samegraph.graph.model import TensorType

from .table import INFERENCE, Call


def _layer(
    op: str, operands: tuple[str, ...], result: TensorType, saved: int = 0, **own: Any
) -> Call:
    _, directions, _, hidden = result.shape
    attributes = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[directions - 1]}
    return Call(op, (*operands[:4], None, *operands[4:]), attributes | own, saved)


@INFERENCE.register("RNN")
def rnn(*operands: str, activation: str, types: list[TensorType]) -> Call:
    return _layer("RNN", operands, types[-1], activations=[activation] * types[-1].shape[1])


@INFERENCE.register("GRU")
def gru(*operands: str, linear_before_reset: bool, types: list[TensorType]) -> Call:
    return _layer("GRU", operands, types[-1], linear_before_reset=int(linear_before_reset))


@INFERENCE.register("LSTM")
def lstm(*operands: str, cell: bool, types: list[TensorType]) -> Call:
    return _layer("LSTM", operands, types[-1], saved=int(cell))
