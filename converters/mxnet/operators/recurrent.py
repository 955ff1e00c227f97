"""Recurrent layers, on the fused kernel."""

from dataclasses import replace
from typing import Any

import numpy as np
from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.builder import Tensor, concat
from samegraph.graph.model import Graph, TensorType

from ..editing import Editor
from ..table import OPERATORS

# The indices of ONNX's gates, in MXNet's order.
_GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}


def with_weights_in_one(graph: Graph) -> Graph:
    """Each layer gets the kernel's one vector in place of W, R and B."""
    editor = Editor(graph)
    for node in graph.nodes:
        if order := _GATE_ORDERS.get(node.op):
            editor.stand_for(node)
            w, r, b = map(editor.tensor, node.inputs[1:4])
            vector = editor.emit(_vector(w, r, b, order))
            node = replace(node, inputs=(node.inputs[0], vector, *node.inputs[4:]))
        editor.nodes.append(node)
    return editor.finished()


def _vector(w: Tensor, r: Tensor, b: Tensor, order: list[int]) -> Tensor:
    """Flatten W and R of each direction, and then all the biases, into one vector."""
    directions = w.shape[0]

    def in_order(whole: Tensor, count: int) -> Tensor:
        indices = len(order) * np.arange(count)[:, None] + order
        return whole.reshape(indices.size, -1).take(indices, 0).reshape(count, -1)

    matrices = concat([in_order(w, directions), in_order(r, directions)], 1)
    return concat([matrices.reshape(-1), in_order(b, 2 * directions).reshape(-1)], 0)


def _run(mode: str, operands: tuple[Symbol, ...], result: TensorType, cell: bool = False) -> Any:
    steps, directions, batch, hidden = result.shape
    made = sym.RNN(
        *operands,
        mode=mode,
        state_size=hidden,
        num_layers=1,
        bidirectional=directions == 2,
        state_outputs=cell,
    )
    if directions == 1:
        sequence = sym.reshape(made[0], result.shape)
    else:
        sequence = sym.transpose(sym.reshape(made[0], (steps, batch, 2, hidden)), (0, 2, 1, 3))
    return (sequence, made[2]) if cell else sequence


@OPERATORS.register("RNN")
def rnn(*operands: Symbol, activation: str, types: list[TensorType]) -> Symbol:
    return _run(f"rnn_{activation.lower()}", operands, types[-1])


@OPERATORS.register("GRU", when=lambda *_, linear_before_reset: linear_before_reset)
def gru(*operands: Symbol, linear_before_reset: bool, types: list[TensorType]) -> Symbol:
    return _run("gru", operands, types[-1])


@OPERATORS.register("LSTM")
def lstm(*operands: Symbol, cell: bool, types: list[TensorType]) -> Any:
    return _run("lstm", operands, types[-1], cell)
