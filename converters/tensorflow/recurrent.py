"""Recurrent layers: LSTM on the fused kernel, and the others as a loop in the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from .table import OPERATORS

Results = list[tf.Tensor]
"""One direction's sequence, and any last state."""


def _each_direction(
    run: Callable[..., Results], x: tf.Tensor, rest: Sequence[tf.Tensor]
) -> Results:
    """`run` takes the steps, W and R as input by output, their two biases and the first states."""
    sequences, lasts = [], []
    for is_reversed, (w, r, b, *first) in enumerate(zip(*map(tf.unstack, rest), strict=True)):
        steps = tf.reverse(x, [0]) if is_reversed else x
        sequence, *last = run(steps, tf.transpose(w), tf.transpose(r), *tf.split(b, 2), *first)
        sequences.append(tf.reverse(sequence, [0]) if is_reversed else sequence)
        lasts.append(last)
    return [tf.stack(sequences, 1), *(tf.stack(list(each)) for each in zip(*lasts, strict=True))]


def _looped(
    step: Callable[..., tf.Tensor],
    x: tf.Tensor,
    w: tf.Tensor,
    r: tf.Tensor,
    input_bias: tf.Tensor,
    hidden_bias: tf.Tensor,
    first: tf.Tensor,
) -> Results:
    """`step` takes R, its bias, the state and the input's share of the gates, to a new state."""
    steps, batch, width = x.shape
    shares = tf.reshape(_dense(tf.reshape(x, (-1, width)), w, input_bias), (steps, batch, -1))
    return [tf.scan(partial(step, r, hidden_bias), shares, first)]


def _dense(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(tf.matmul(x, w), b)


@OPERATORS.register("RNN")
def rnn(x: tf.Tensor, *rest: tf.Tensor, activation: str) -> tf.Tensor:
    def step(r: tf.Tensor, b: tf.Tensor, h: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        return (tf.nn.relu if activation == "Relu" else tf.tanh)(share + _dense(h, r, b))

    return _each_direction(partial(_looped, step), x, rest)[0]


@OPERATORS.register("GRU")
def gru(x: tf.Tensor, *rest: tf.Tensor, linear_before_reset: bool) -> tf.Tensor:
    def step(r: tf.Tensor, b: tf.Tensor, h: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        given, recalled = tf.split(share, 3, 1), tf.split(_dense(h, r, b), 3, 1)
        update, reset = (tf.sigmoid(given[gate] + recalled[gate]) for gate in (0, 1))
        if linear_before_reset:
            memory = reset * recalled[2]
        else:
            memory = _dense(reset * h, tf.split(r, 3, 1)[2], tf.split(b, 3)[2])
        candidate = tf.tanh(given[2] + memory)
        return candidate + update * (h - candidate)

    return _each_direction(partial(_looped, step), x, rest)[0]


def _in_kernel_order(gates: tf.Tensor) -> tf.Tensor:
    admit, emit, keep, candidate = tf.split(gates, 4, -1)
    return tf.concat([admit, candidate, keep, emit], -1)


def _block_lstm(
    x: tf.Tensor,
    w: tf.Tensor,
    r: tf.Tensor,
    input_bias: tf.Tensor,
    hidden_bias: tf.Tensor,
    h: tf.Tensor,
    c: tf.Tensor,
) -> Results:
    # Not BlockLSTMV2, whose gradient is registered with this kernel's order of gates.
    made = tf.raw_ops.BlockLSTM(
        seq_len_max=x.shape[0],
        x=x,
        cs_prev=c,
        h_prev=h,
        w=_in_kernel_order(tf.concat([w, r], 0)),
        b=_in_kernel_order(input_bias + hidden_bias),
        forget_bias=0,
        cell_clip=-1,
        **dict.fromkeys(("wci", "wcf", "wco"), tf.zeros(h.shape[1])),
    )
    return [made.h, made.cs[-1]]


@OPERATORS.register("LSTM")
def lstm(x: tf.Tensor, *rest: tf.Tensor, cell: bool) -> Any:
    sequence, last_cell = _each_direction(_block_lstm, x, rest)
    return (sequence, last_cell) if cell else sequence
