"""Recurrent layers."""

from dataclasses import replace
from typing import Any

from samegraph.graph.model import TensorType

from .table import INFERENCE, TRAINING, Call


def _layer(
    op: str, operands: tuple[str, ...], result: TensorType, saved: int = 0, **own: Any
) -> Call:
    _, directions, _, hidden = result.shape
    direction = "bidirectional" if directions == 2 else "forward"
    attributes = {"hidden_size": hidden, "direction": direction}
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


def _runs_one_way(x: TensorType, w: TensorType, *_: TensorType, **__: Any) -> bool:
    return w.shape[0] == 1


TRAINING.register("GRU", when=_runs_one_way)(gru)


@TRAINING.register("LSTM", when=_runs_one_way)
def trained_lstm(*operands: str, cell: bool, types: list[TensorType]) -> Call:
    # The gradient builder counts on all eight inputs, the last being the peepholes.
    call = _layer("LSTM", operands, types[-1], saved=1 if cell else 2)
    return replace(call, operands=(*call.operands, None))
