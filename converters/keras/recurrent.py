"""Recurrent nodes on Keras's own layers, which choose between cuDNN and a loop."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.recurrent import Result
from samegraph.graph.decompositions.recurrent import layer as recurrent_node
from samegraph.graph.model import Node, TensorType
from samegraph.graph.shapes import GATES

from .table import OPERATORS

_LSTM_GATES = np.array([0, 2, 3, 1])
"""Where ONNX has Keras's input, forget, cell and output gates."""


def _with_kerass_weights(op: str, x: Tensor, *rest: Tensor, **settings: Any) -> Result:
    """The node's W, R and B become the layer's kernel, recurrent kernel and bias."""
    w, r, b, *first = rest
    rows = w.shape[1]

    def in_order(weight: Tensor) -> Tensor:
        if op == "LSTM":
            weight = weight.reshape(GATES[op], -1).take(_LSTM_GATES, 0)
        return weight.reshape(rows, -1)

    kernels = [in_order(each).transpose(1, 0) for each in (w, r)]
    bias = b.reshape(2, rows)
    if not settings.get("linear_before_reset"):  # else Keras keeps the two apart as well
        bias = in_order(bias.reduce("ReduceSum", [0])).reshape(rows)
    made = recurrent_node(op, x, *rest, is_arranged=True, **settings)
    step = (made if isinstance(made, Tensor) else made[0]).producer
    assert step is not None
    step.operands = [x, *kernels, bias, *first]
    return made


def layer_for(node: Node, types: dict[str, TensorType]) -> keras.layers.RNN:
    """Build a node's Keras layer. Its own weights are placeholders: each call gives the graph's."""
    steps, batch, width = types[node.inputs[0]].shape
    result = types[node.output]
    settings = {"return_sequences": True, "return_state": True, "dtype": result.dtype}
    settings |= dict.fromkeys(("kernel_initializer", "recurrent_initializer"), "zeros")
    if node.op == "GRU":
        settings["reset_after"] = bool(node.attributes["linear_before_reset"])
    elif node.op == "RNN":
        settings["activation"] = node.attributes["activation"].lower()
    kind = getattr(keras.layers, "SimpleRNN" if node.op == "RNN" else node.op)
    layer = kind(result.shape[-1], **settings)
    layer.build((batch, steps, width))
    return layer


def run_layer(x: Any, *rest: Any, layer: keras.layers.RNN, cell: bool) -> Any:
    weights = list(rest[:3])
    first = [state[0] for state in rest[3:]]
    # These transposes cancel the layer's own, and those of a model that has the batch first.
    (sequence, *last), _ = layer.stateless_call(
        weights, layer.non_trainable_variables, ops.transpose(x, (1, 0, 2)), initial_state=first
    )
    sequence = ops.expand_dims(ops.transpose(sequence, (1, 0, 2)), 1)
    return (sequence, ops.expand_dims(last[1], 0)) if cell else sequence


def _is_onnxs_one_way(x: TensorType, w: TensorType, *_: TensorType, **settings: Any) -> bool:
    return "is_arranged" not in settings and w.shape[0] == 1


for _op in GATES:
    OPERATORS.rewrite(_op, when=_is_onnxs_one_way)(partial(_with_kerass_weights, _op))
    OPERATORS.register(_op, when=lambda *_, **settings: "is_arranged" in settings)(run_layer)
