"""Recurrent layers: two directions as two layers, and one direction step by step."""

from collections.abc import Callable
from typing import Any

from samegraph.graph.builder import Tensor, concat

from .table import decomposes

Result = Tensor | tuple[Tensor, Tensor]


def layer(op: str, *operands: Tensor, **attributes: Any) -> Result:
    """A recurrent node's sequence, and with `cell` its last cell state too."""
    sequence = operands[0].builder.add(op, *operands, **attributes)
    if not attributes.get("cell"):
        return sequence
    assert sequence.producer is not None
    return sequence, sequence.builder.extra_output(sequence.producer, operands[-1].type)


def _each_direction(
    op: str, x: Tensor, weights: list[Tensor], attributes: dict[str, Any]
) -> Result:
    halves = zip(*(each.split(2, 0) for each in weights), strict=True)
    ahead, back = (
        layer(op, steps, *half, **attributes)
        for steps, half in zip((x, x.flip(0)), halves, strict=True)
    )
    if isinstance(ahead, Tensor) and isinstance(back, Tensor):
        return concat([ahead, back.flip(0)], 1)
    assert isinstance(ahead, tuple)
    assert isinstance(back, tuple)
    return concat([ahead[0], back[0].flip(0)], 1), concat([ahead[1], back[1]], 0)


def _unrolled(op: str, step: Callable[..., list[Tensor]]) -> None:
    """`step` takes the input's share of the gates, R, its bias and the states, to new states."""

    @decomposes(op)
    def run(x: Tensor, w: Tensor, r: Tensor, b: Tensor, *first: Tensor, **settings: Any) -> Result:
        if w.shape[0] == 2:
            return _each_direction(op, x, [w, r, b, *first], settings)
        (steps, batch, width), hidden = x.shape, r.shape[2]
        input_bias, hidden_bias = b.reshape(-1).split(2, 0)
        shares = _dense(x.reshape(-1, width), w.reshape(-1, width), input_bias)
        r, states = r.reshape(-1, hidden), [state.reshape(batch, hidden) for state in first]
        sequence = []
        for share in shares.split(steps, 0):
            states = step(share, r, hidden_bias, *states, **settings)
            sequence.append(states[0])
        whole = concat(sequence, 0).reshape(steps, 1, batch, hidden)
        return (whole, states[1].reshape(1, batch, hidden)) if settings.get("cell") else whole


def _dense(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return x.apply("Gemm", w, b, transpose_b=True)


def _rnn_step(share: Tensor, r: Tensor, b: Tensor, h: Tensor, *, activation: str) -> list[Tensor]:
    return [(share + _dense(h, r, b)).apply(activation)]


def _gru_step(
    share: Tensor, r: Tensor, b: Tensor, h: Tensor, *, linear_before_reset: bool
) -> list[Tensor]:
    given, recalled = share.split(3, 1), _dense(h, r, b).split(3, 1)
    update, reset = ((given[gate] + recalled[gate]).apply("Sigmoid") for gate in (0, 1))
    if linear_before_reset:
        memory = reset * recalled[2]
    else:
        memory = _dense(reset * h, r.split(3, 0)[2], b.split(3, 0)[2])
    candidate = (given[2] + memory).apply("Tanh")
    return [candidate + update * (h - candidate)]


def _lstm_step(
    share: Tensor, r: Tensor, b: Tensor, h: Tensor, c: Tensor, *, cell: bool
) -> list[Tensor]:
    *gates, candidate = (share + _dense(h, r, b)).split(4, 1)
    admit, emit, keep = (gate.apply("Sigmoid") for gate in gates)
    c = keep * c + admit * candidate.apply("Tanh")
    return [emit * c.apply("Tanh"), c]


_unrolled("RNN", _rnn_step)
_unrolled("GRU", _gru_step)
_unrolled("LSTM", _lstm_step)
