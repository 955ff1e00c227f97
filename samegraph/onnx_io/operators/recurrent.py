"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.decompositions.recurrent import layer

from .selection import reverse_sequence
from .table import reads

_Optional = Tensor | None


def _recurrent(
    op: str,
    operands: Sequence[_Optional],
    attributes: dict[str, Any],
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    **unusual: Any,
) -> list[Tensor]:
    """Read a recurrent layer, and return its output sequence and its final states.

    `attributes` are the canonical node's. `unusual` collects ONNX's other attributes, such as
    `clip`, which are not supported. A `layout` of 1 puts the batch axis before the time axis.
    """
    x, w, r, b, lengths, *given = operands
    if x is None or w is None or r is None:
        raise BadModel("it lacks its input or its weights")
    if used := [name for name, value in unusual.items() if value]:
        raise Unsupported(f"{used[0]} is not supported")
    x = x.transpose(1, 0, 2) if layout else x
    (steps, batch, _), (directions, rows, hidden) = x.shape, r.shape
    if directions != {"forward": 1, "reverse": 1, "bidirectional": 2}[direction]:
        raise BadModel(f"a {direction} layer cannot have weights for {directions} directions")
    zeros = x.builder.full((directions, batch, hidden), 0, x.dtype)
    if layout:
        given = [state.transpose(1, 0, 2) if state else None for state in given]
    states = [state or zeros for state in given]
    b = b or x.builder.full((directions, 2 * rows), 0, x.dtype)
    if lengths is None or (lengths.is_constant and set(lengths.ints()) == {steps}):
        sequence, *finals = _whole(op, x, [w, r, b, *states], attributes, direction == "reverse")
    else:
        sequence, *finals = _padded_batch(op, x, lengths, [w, r, b, *states], attributes, direction)
    if layout:
        return [sequence.transpose(2, 0, 1, 3), *(final.transpose(1, 0, 2) for final in finals)]
    return [sequence, *finals]


def _outputs(
    op: str, x: Tensor, operands: list[Tensor], attributes: dict[str, Any]
) -> list[Tensor]:
    """A layer's output sequence, and its last cell state if that is asked for."""
    made = layer(op, x, *operands, **attributes)
    return list(made) if isinstance(made, tuple) else [made]


def _whole(
    op: str, x: Tensor, operands: list[Tensor], attributes: dict[str, Any], is_reversed: bool
) -> list[Tensor]:
    """Run a layer over every step. `operands` are its weights and its first states."""
    sequence, *cell = _outputs(op, x.flip(0) if is_reversed else x, operands, attributes)
    steps, directions, batch, hidden = sequence.shape
    # The final hidden state is the last step going forward, and the first going backward.
    ends = [sequence.parts({0: range(steps - 1, steps), 1: range(1)})]
    if directions == 2:
        ends.append(sequence.parts({0: range(1), 1: range(1, 2)}))
    final = concat(ends, 1).reshape(directions, batch, hidden)
    return [sequence.flip(0) if is_reversed else sequence, final, *cell]


def _padded_batch(
    op: str,
    x: Tensor,
    lengths: Tensor,
    operands: list[Tensor],
    attributes: dict[str, Any],
    direction: str,
) -> list[Tensor]:
    """Run a layer over the first `lengths` steps of each sample. Later steps give zeros."""
    if direction == "bidirectional":
        halves = zip(*(each.split(2, 0) for each in operands), strict=True)
        forward, backward = (
            _padded_batch(op, x, lengths, list(half), attributes, way)
            for half, way in zip(halves, ("forward", "reverse"), strict=True)
        )
        pairs = zip(forward, backward, strict=True)
        return [concat(pair, 0 if index else 1) for index, pair in enumerate(pairs)]
    is_reversed = direction == "reverse"
    x = reverse_sequence(x, lengths) if is_reversed else x
    histories = _states_by_step(op, x, operands, attributes)
    steps, batch, hidden = histories[0].shape
    counts = lengths.cast("int64").apply("Min", steps)
    is_inside = x.builder.arange(steps).reshape(steps, 1, 1).apply("Less", counts.unsqueeze(1))
    histories = [is_inside.where(history, 0) for history in histories]
    last = (counts - 1).apply("Max", 0) * batch + x.builder.arange(batch)
    finals = [history.reshape(-1, hidden).take(last, 0).unsqueeze(0) for history in histories]
    sequence = reverse_sequence(histories[0], lengths) if is_reversed else histories[0]
    return [sequence.unsqueeze(1), *finals]


def _states_by_step(
    op: str, x: Tensor, operands: list[Tensor], attributes: dict[str, Any]
) -> list[Tensor]:
    """One direction's hidden state after each step, and its cell state if that is asked for."""
    if not attributes.get("cell"):
        return [_outputs(op, x, operands, attributes)[0].select(1, 0)]
    # A layer gives only its last cell state, so run it one step at a time.
    weights, states = operands[:3], operands[3:]
    history = []
    for step in x.split(x.shape[0], 0):
        hidden, cell = _outputs(op, step, weights + states, attributes)
        states = [hidden.select(1, 0), cell]
        history.append(states)
    return [concat(each, 0) for each in zip(*history, strict=True)]


def _check_activations(given: Sequence[str], usual: Sequence[str]) -> None:
    """Accept only the `usual` activations: left out, listed once, or listed for each direction."""
    if [name.capitalize() for name in given] not in ([], [*usual], [*usual, *usual]):
        raise Unsupported(f"the activations {', '.join(given)} are not supported")


def _padded(operands: Sequence[_Optional], count: int) -> list[_Optional]:
    return [*operands, *[None] * (count - len(operands))]


@reads("RNN")
def rnn(*operands: _Optional, activations: Sequence[str] = (), **settings: Any) -> list[Tensor]:
    activation = "Relu" if activations and activations[0].capitalize() == "Relu" else "Tanh"
    _check_activations(activations, [activation])
    return _recurrent("RNN", _padded(operands, 6), {"activation": activation}, **settings)


@reads("GRU")
def gru(
    *operands: _Optional, activations: Sequence[str] = (), linear_before_reset: int = 0, **rest: Any
) -> list[Tensor]:
    _check_activations(activations, ["Sigmoid", "Tanh"])
    attributes = {"linear_before_reset": bool(linear_before_reset)}
    return _recurrent("GRU", _padded(operands, 6), attributes, **rest)


@reads("LSTM")
def lstm(
    *operands: _Optional, activations: Sequence[str] = (), output_count: int, **settings: Any
) -> list[Tensor]:
    _check_activations(activations, ["Sigmoid", "Tanh", "Tanh"])
    *usual, peepholes = _padded(operands, 8)
    if peepholes is not None and (peepholes.value is None or peepholes.value.any()):
        raise Unsupported("peepholes are not supported")
    # `cell` asks for the last cell state, which is the third output.
    return _recurrent("LSTM", usual, {"cell": output_count == 3}, **settings)
