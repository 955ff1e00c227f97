"""Recurrent layers as scans. The inputs' product is taken before the loop, where that is faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .broadcasting import add
from .dense import matmul
from .table import OPERATORS

States = tuple[Array, ...]
"""The hidden state comes first."""
Cell = Callable[[Array, States], States]
"""From the gates' inputs and the old states to the new states."""
_FEWEST_ROWS_IN_LOOP = 5


def _each_direction(run: Callable[..., Any], x: Array, *rest: Array) -> tuple[Array, Array]:
    """The sequences, and the last of each direction's states.

    `run` takes the steps, W and R as input by output, their two biases and the first states.
    """
    sequences, lasts = [], []
    for way in range(len(rest[0])):
        w, r, b, *first = (each[way] for each in rest)
        steps = jnp.flip(x, 0) if way else x
        last, sequence = run(steps, w.T, r.T, *b.reshape(2, -1), tuple(first))
        sequences.append(jnp.flip(sequence, 0) if way else sequence)
        lasts.append(last[-1])
    return jnp.stack(sequences, 1), jnp.stack(lasts)


def _additive(cell: Cell, operands: tuple[Array, ...], infers_on_cpu: bool) -> tuple[Array, Array]:
    """Run a layer whose gates take the plain sum of the projected input and the projected state."""

    def run(x: Array, w: Array, r: Array, bias: Array, hidden_bias: Array, first: States) -> Any:
        bias = bias + hidden_bias
        if not infers_on_cpu or x.shape[1] < _FEWEST_ROWS_IN_LOOP:
            return _scanned(cell, r, add(matmul(x, w), bias), first)

        def step(states: States, given: Array) -> tuple[States, Array]:
            # XLA runs the two products side by side, which beats splitting one among its threads.
            states = cell(jnp.matmul(given, w) + jnp.matmul(states[0], r) + bias, states)
            return states, states[0]

        return lax.scan(step, first, x)

    return _each_direction(run, *operands)


def _scan(cell: Cell, r: Array, shares: Array, first: States) -> Any:
    def step(states: States, share: Array) -> tuple[States, Array]:
        states = cell(share + jnp.matmul(states[0], r), states)
        return states, states[0]

    return lax.scan(step, first, shares)


def _scan_keeping(cell: Cell, r: Array, shares: Array, first: States) -> Any:
    (last, sequence), pull_back = jax.vjp(partial(_scan, cell, r), shares, first)
    return (last, sequence), (pull_back, first[0], sequence)


def _scan_gradients(cell: Cell, kept: Any, given: Any) -> Any:
    """Compute the scan's gradients, R's as one product after the loop instead of one per step."""
    pull_back, first, sequence = kept
    d_shares, d_first = pull_back(given)
    before = jnp.concatenate([first[None], sequence[:-1]])
    return jnp.tensordot(before, d_shares, ((0, 1), (0, 1))), d_shares, d_first


_scanned = jax.custom_vjp(_scan, nondiff_argnums=(0,))
_scanned.defvjp(_scan_keeping, _scan_gradients)


@OPERATORS.register("RNN")
def rnn(*operands: Array, activation: str, infers_on_cpu: bool) -> Array:
    activate = jax.nn.relu if activation == "Relu" else jnp.tanh
    return _additive(lambda gate, _: (activate(gate),), operands, infers_on_cpu)[0]


def _lstm_cell(gates: Array, states: States) -> States:
    input_gate, output_gate, forget_gate, candidate = jnp.split(gates, 4, 1)
    kept = jax.nn.sigmoid(forget_gate) * states[1]
    memory = kept + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(memory), memory


@OPERATORS.register("LSTM")
def lstm(*operands: Array, cell: bool, infers_on_cpu: bool) -> Any:
    sequence, last_cell = _additive(_lstm_cell, operands, infers_on_cpu)
    return (sequence, last_cell) if cell else sequence


@OPERATORS.register("GRU")
def gru(*operands: Array, linear_before_reset: bool) -> Array:
    def run(x: Array, w: Array, r: Array, bias: Array, hidden_bias: Array, first: States) -> Any:
        gated = 2 * len(r)

        def recall(h: Array, columns: slice) -> Array:
            return jnp.matmul(h, r[:, columns]) + hidden_bias[columns]

        def step(states: States, share: Array) -> tuple[States, Array]:
            (h,) = states
            recalled = recall(h, slice(None if linear_before_reset else gated))
            update, reset = jnp.split(jax.nn.sigmoid(share[:, :gated] + recalled[:, :gated]), 2, 1)
            if linear_before_reset:
                memory = reset * recalled[:, gated:]
            else:
                memory = recall(reset * h, slice(gated, None))
            candidate = jnp.tanh(share[:, gated:] + memory)
            h = candidate + update * (h - candidate)
            return (h,), h

        return lax.scan(step, first, add(matmul(x, w), bias))

    return _each_direction(run, *operands)[0]
