"""Recurrent layers: a bidirectional one as two layers, and each direction unrolled in time."""

from collections.abc import Callable
from typing import Any

from samegraph.graph.builder import Tensor, concat

from .table import decomposes

Result = Tensor | tuple[Tensor, Tensor]


def layer(op: str, *operands: Tensor, **attributes: Any) -> Result:
    """Add a recurrent node, and return its output sequence.

    If an LSTM's `cell` attribute is true, its last cell state is returned too.
    """
    sequence = operands[0].builder.add(op, *operands, **attributes)
    if not attributes.get("cell"):
        return sequence
    assert sequence.producer is not None
    return sequence, sequence.builder.extra_output(sequence.producer, operands[-1].type)


def _each_direction(
    op: str, x: Tensor, weights: list[Tensor], attributes: dict[str, Any]
) -> Result:
    halves = zip(*(each.split(2, 0) for each in weights), strict=True)
    directions = zip((x, x.flip(0)), halves, strict=True)
    forward, backward = (layer(op, steps, *half, **attributes) for steps, half in directions)
    if isinstance(forward, Tensor) and isinstance(backward, Tensor):
        return concat([forward, backward.flip(0)], 1)
    assert isinstance(forward, tuple)
    assert isinstance(backward, tuple)
    return concat([forward[0], backward[0].flip(0)], 1), concat([forward[1], backward[1]], 0)


def _unrolled(op: str, step: Callable[..., list[Tensor]]) -> None:
    """Register a decomposition that unrolls `op` in time.

    `step` computes one time step's states. It takes the projected input `xw`, the recurrent weights
    (ONNX's R), their bias, and the previous states.
    """

    @decomposes(op)
    def run(x: Tensor, w: Tensor, r: Tensor, b: Tensor, *first: Tensor, **settings: Any) -> Result:
        # The weights' first axis counts the directions. `first` holds the initial states.
        if w.shape[0] == 2:
            return _each_direction(op, x, [w, r, b, *first], settings)
        (steps, batch, width), hidden = x.shape, r.shape[2]
        input_bias, hidden_bias = b.reshape(-1).split(2, 0)
        projections = _dense(x.reshape(-1, width), w.reshape(-1, width), input_bias)
        r = r.reshape(-1, hidden)
        states = [state.reshape(batch, hidden) for state in first]
        sequence = []
        for xw in projections.split(steps, 0):
            states = step(xw, r, hidden_bias, *states, **settings)
            sequence.append(states[0])
        whole = concat(sequence, 0).reshape(steps, 1, batch, hidden)
        return (whole, states[1].reshape(1, batch, hidden)) if settings.get("cell") else whole


def _dense(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return x.apply("Gemm", w, b, transpose_b=True)


def _rnn_step(xw: Tensor, r: Tensor, b: Tensor, h: Tensor, *, activation: str) -> list[Tensor]:
    return [(xw + _dense(h, r, b)).apply(activation)]


def _gru_step(
    xw: Tensor, r: Tensor, b: Tensor, h: Tensor, *, linear_before_reset: bool
) -> list[Tensor]:
    from_input, from_hidden = xw.split(3, 1), _dense(h, r, b).split(3, 1)
    update, reset = ((from_input[gate] + from_hidden[gate]).apply("Sigmoid") for gate in (0, 1))
    if linear_before_reset:
        memory = reset * from_hidden[2]
    else:
        memory = _dense(reset * h, r.split(3, 0)[2], b.split(3, 0)[2])
    candidate = (from_input[2] + memory).apply("Tanh")
    return [candidate + update * (h - candidate)]


def _lstm_step(
    xw: Tensor, r: Tensor, b: Tensor, h: Tensor, c: Tensor, *, cell: bool
) -> list[Tensor]:
    *gates, candidate = (xw + _dense(h, r, b)).split(4, 1)
    input_gate, output_gate, forget_gate = (gate.apply("Sigmoid") for gate in gates)
    c = forget_gate * c + input_gate * candidate.apply("Tanh")
    return [output_gate * c.apply("Tanh"), c]


_unrolled("RNN", _rnn_step)
_unrolled("GRU", _gru_step)
_unrolled("LSTM", _lstm_step)
