"""Recurrent layers: on a fused kernel where that is faster, and else as a loop in the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ..context import ConversionContext
from ..loops import Tensors, recurrence
from ..table import OPERATORS
from .dense import biased

# The indices of ONNX's gates, in each kernel's order.
_BLOCK_GATES = (0, 3, 2, 1)
_CUDNN_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2)}


def _each_direction(
    run: Callable[..., Tensors], x: tf.Tensor, rest: Sequence[tf.Tensor]
) -> Tensors:
    """Run each direction of a layer.

    `run` takes the steps, W, R, their two biases and the first states. It gives one direction's
    sequence, and any last cell state.
    """
    sequences, lasts = [], []
    for is_reversed, (w, r, b, *first) in enumerate(zip(*map(tf.unstack, rest), strict=True)):
        steps = tf.reverse(x, [0]) if is_reversed else x
        sequence, *last = run(steps, w, r, *tf.split(b, 2), *first)
        sequences.append(tf.reverse(sequence, [0]) if is_reversed else sequence)
        lasts.append(last)
    return [tf.stack(sequences, 1), *(tf.stack(list(each)) for each in zip(*lasts, strict=True))]


def _shares(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor, setting: ConversionContext) -> tf.Tensor:
    """The input's share of the gates, for all steps in one product."""
    rows = tf.matmul(tf.reshape(x, (-1, x.shape[-1])), tf.transpose(w))
    return tf.reshape(biased(rows, b, setting), (*x.shape[:-1], -1))


def _gates(stacked: tf.Tensor, order: Sequence[int]) -> Tensors:
    gates = tf.split(stacked, len(order))
    return [gates[index] for index in order]


def _has_cudnn(x: tf.Tensor, setting: ConversionContext) -> bool:
    """Whether cuDNN's recurrent operator can run. Apple's plug-in serves it too."""
    return setting.kernels == "GPU" and x.dtype != tf.bfloat16


def _cudnn(mode: str, training: bool, x: tf.Tensor, *rest: tf.Tensor) -> Tensors:
    weights, first = rest[:4], rest[4:]
    flat = [tf.reshape(gate, [-1]) for each in weights for gate in _gates(each, _CUDNN_GATES[mode])]
    made = tf.raw_ops.CudnnRNNV3(
        input=x,
        input_h=first[0][None],
        input_c=first[-1][None],  # a GRU ignores it
        params=tf.concat(flat, 0),
        sequence_lengths=[x.shape[0]] * x.shape[1],
        rnn_mode=mode,
        is_training=training,
    )
    sequence = tf.ensure_shape(made.output, (x.shape[0], *first[0].shape))
    return [sequence, *(tf.reshape(made.output_c, cell.shape) for cell in first[1:])]


@OPERATORS.register("RNN")
def rnn(x: tf.Tensor, *rest: tf.Tensor, activation: str, setting: ConversionContext) -> tf.Tensor:
    def step(share: tf.Tensor, recalled: tf.Tensor, h: tf.Tensor) -> Tensors:
        return [(tf.nn.relu if activation == "Relu" else tf.tanh)(share + recalled)]

    return _each_direction(partial(_looped, setting, step), x, rest)[0]


def _looped(
    setting: ConversionContext, step: Callable[..., Tensors], x: tf.Tensor, *rest: tf.Tensor
) -> Tensors:
    w, r, input_bias, hidden_bias, *first = rest
    shares = _shares(x, w, input_bias + hidden_bias, setting)
    sequence, *cells = recurrence(step, shares, tf.transpose(r), first)
    return [sequence, *(states[-1] for states in cells)]


@OPERATORS.register("GRU")
def gru(
    x: tf.Tensor, *rest: tf.Tensor, linear_before_reset: bool, setting: ConversionContext
) -> tf.Tensor:
    if linear_before_reset and _has_cudnn(x, setting):
        return _each_direction(partial(_cudnn, "gru", setting.training), x, rest)[0]
    return _each_direction(partial(_looped_gru, setting, linear_before_reset), x, rest)[0]


def _looped_gru(
    setting: ConversionContext, linear_before_reset: bool, x: tf.Tensor, *rest: tf.Tensor
) -> Tensors:
    w, r, input_bias, hidden_bias, first = rest
    gated = 2 * first.shape[1]
    if linear_before_reset:  # the reset gate then scales the candidate's hidden bias too
        recalling, inner = r, hidden_bias[gated:]
        hidden_bias = tf.concat([hidden_bias[:gated], tf.zeros_like(inner)], 0)
    else:
        recalling, inner = r[:gated], tf.transpose(r[gated:])

    def step(share: tf.Tensor, recalled: tf.Tensor, h: tf.Tensor, inner: tf.Tensor) -> Tensors:
        given = tf.split(share, 3, 1)
        kept = tf.split(recalled, 3 if linear_before_reset else 2, 1)
        update, reset = (tf.sigmoid(given[gate] + kept[gate]) for gate in (0, 1))
        memory = reset * (kept[2] + inner) if linear_before_reset else tf.matmul(reset * h, inner)
        candidate = tf.tanh(given[2] + memory)
        return [candidate + update * (h - candidate)]

    shares = _shares(x, w, input_bias + hidden_bias, setting)
    return recurrence(step, shares, tf.transpose(recalling), [first], [inner])


@OPERATORS.register("LSTM")
def lstm(x: tf.Tensor, *rest: tf.Tensor, cell: bool, setting: ConversionContext) -> Any:
    run: Callable[..., Tensors] = partial(_looped, setting, _lstm_step)
    if _has_cudnn(x, setting):
        run = partial(_cudnn, "lstm", setting.training)
    elif x.dtype == tf.float32 and setting.kernels != "XLA" and not setting.training:
        run = _block_lstm  # its gradient takes several times as long as the loop's
    sequence, last_cell = _each_direction(run, x, rest)
    return (sequence, last_cell) if cell else sequence


def _lstm_step(share: tf.Tensor, recalled: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> Tensors:
    input_gate, output_gate, forget_gate, candidate = tf.split(share + recalled, 4, 1)
    c = tf.sigmoid(forget_gate) * c + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return [tf.sigmoid(output_gate) * tf.tanh(c), c]


def _block_lstm(x: tf.Tensor, *rest: tf.Tensor) -> Tensors:
    w, r, input_bias, hidden_bias, h, c = rest
    made = tf.raw_ops.BlockLSTM(
        seq_len_max=x.shape[0],
        x=x,
        cs_prev=c,
        h_prev=h,
        w=tf.transpose(tf.concat(_gates(tf.concat([w, r], 1), _BLOCK_GATES), 0)),
        b=tf.concat(_gates(input_bias + hidden_bias, _BLOCK_GATES), 0),
        forget_bias=0,
        cell_clip=-1,
        **dict.fromkeys(("wci", "wcf", "wco"), tf.zeros(h.shape[1])),
    )
    return [made.h, made.cs[-1]]
