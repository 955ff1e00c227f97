"""Recurrent layers, on the fused kernel."""

from typing import Any

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .table import OPERATORS


def _matrices(whole: Symbol, count: int, order: Ints) -> list[list[Symbol]]:
    """The flat gates of each matrix or bias in the tensor, in MXNet's order."""
    gates = sym.split(sym.reshape(whole, (-1,)), count * len(order), axis=0)
    return [[gates[index * len(order) + gate] for gate in order] for index in range(count)]


def _packed(w: Symbol, r: Symbol, b: Symbol, directions: int, order: Ints) -> Symbol:
    """The kernel's one vector: W and R of each direction, and then all the biases."""
    pairs = zip(_matrices(w, directions, order), _matrices(r, directions, order), strict=True)
    parts = [*(part for pair in pairs for part in pair), *_matrices(b, 2 * directions, order)]
    return sym.concat(*(gate for part in parts for gate in part), dim=0)


def _run(
    mode: str, order: Ints, operands: tuple[Symbol, ...], result: TensorType, cell: bool = False
) -> Any:
    """`order` lists ONNX's gates as MXNet keeps them."""
    (x, w, r, b, *states), (steps, directions, batch, hidden) = operands, result.shape
    made = sym.RNN(
        x,
        _packed(w, r, b, directions, order),
        *states,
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
    return _run(f"rnn_{activation.lower()}", [0], operands, types[-1])


@OPERATORS.register("GRU", when=lambda *_, linear_before_reset: linear_before_reset)
def gru(*operands: Symbol, linear_before_reset: bool, types: list[TensorType]) -> Symbol:
    return _run("gru", [1, 0, 2], operands, types[-1])


@OPERATORS.register("LSTM")
def lstm(*operands: Symbol, cell: bool, types: list[TensorType]) -> Any:
    return _run("lstm", [0, 2, 3, 1], operands, types[-1], cell)
