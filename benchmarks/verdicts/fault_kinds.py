"""The faults that the benchmark plants: of one node, or of a few that meet in one graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from samegraph.graph.builder import Tensor, concat
from samegraph.graph.model import Node

Change = Callable[..., Tensor]
"""Takes the operator, the node's inputs and its attributes."""


def _with(**changed: Any) -> Change:
    return lambda op, x, *rest, **attributes: x.apply(op, *rest, **attributes | changed)


def _operand(position: int, change: Callable[[Tensor], Tensor]) -> Change:
    def fault(op: str, *operands: Tensor, **attributes: Any) -> Tensor:
        x, *rest = (change(x) if place == position else x for place, x in enumerate(operands))
        return x.apply(op, *rest, **attributes)

    return fault


def _shifted_padding(op: str, x: Tensor, *rest: Tensor, pads: Any, **attributes: Any) -> Tensor:
    top, left, bottom, right = pads
    return x.apply(op, *rest, pads=(top - 1, left, bottom + 1, right), **attributes)


def _detached(x: Tensor) -> Tensor:
    """The same values without a gradient: Floor has none."""
    return (x * 2.0**30).apply("Floor") * 2.0**-30


def _steeper(x: Tensor, excess: float = 0.001) -> Tensor:
    """The same values, with a gradient that much too large."""
    return x + (x - _detached(x)) * excess


def _gradient_flipped(x: Tensor, axis: int) -> Tensor:
    return _detached(x) + (x - _detached(x)).flip(axis)


def _unmasked(op: str, x: Tensor) -> Tensor:
    return _detached(x).apply(op) + (x - _detached(x))


def _leaky(op: str, x: Tensor, alpha: float = 0.001) -> Tensor:
    return x.apply("LeakyRelu", alpha=alpha)


def _small_values(change: Callable[[Tensor], Tensor]) -> Change:
    """Changes only the results that are far smaller than the largest."""

    def fault(op: str, x: Tensor, *rest: Tensor, **attributes: Any) -> Tensor:
        y = x.apply(op, *rest, **attributes)
        return y.apply("Abs").apply("Less", 30).where(change(y), y)

    return fault


def _swapped_gates(w: Tensor) -> Tensor:
    first, second, third, fourth = w.split(4, 1)
    return concat([first, third, second, fourth], 1)


def _average(op: str, x: Tensor, **window: Any) -> Tensor:
    return x.apply("AveragePool", **window, count_pads=False)


def _unbiased(op: str, x: Tensor, scale: Tensor, shift: Tensor, **attributes: Any) -> Tensor:
    return x.apply(op, scale * (1 - 1 / x.shape[-1]) ** 0.5, shift, **attributes)


def _is_padded(node: Node) -> bool:
    return bool(node.attributes["pads"][0])


def _has_bias(node: Node) -> bool:
    return len(node.inputs) > 2


@dataclass(frozen=True)
class Fault:
    change: Change
    ops: tuple[str, ...]
    """Those of the node that is changed."""
    mode: str = "infer"
    suits: Callable[[Node], object] = bool
    after: tuple[str, ...] = ()
    """The operators that must lead to it, in order. Alone, the node is right."""
    before: tuple[str, ...] = ()
    """Likewise those that must follow it."""
    on_edge: bool = False
    """Whether `change` takes only the operand that comes from the node before."""
    networks: tuple[str, ...] = ("googlenet", "resnet50", "lstm", "transformer")


def _fusion(chain: str, change: Change, *networks: str, mode: str = "infer") -> Fault:
    """`chain` lists the operators, with a star on the one that is changed."""
    ops = chain.split()
    place = next(index for index, op in enumerate(ops) if op.endswith("*"))
    after, before = tuple(ops[:place]), tuple(ops[place + 1 :])
    return Fault(
        change, (ops[place].rstrip("*"),), mode, after=after, before=before, networks=networks
    )


def _edge(source: str, reader: str, change: Callable[[Tensor], Tensor], *networks: str) -> Fault:
    """The gradient that `reader` passes back to `source` is changed."""
    return Fault(change, (reader,), "train", after=(source,), on_edge=True, networks=networks)


def _beside_large(op: str, change: Callable[[Tensor], Tensor]) -> Fault:
    return Fault(_small_values(change), (op,), suits=_is_uneven, networks=("uneven",))


def _is_uneven(node: Node) -> bool:
    return node.name.startswith("uneven")


def _scaled(factor: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x * factor


_WEIGHTED = ("Conv", "Gemm", "MatMul", "LSTM")
_NORMS = ("BatchNormalization", "LayerNormalization")
_NO_BIAS = _operand(2, _scaled(0))
FAULTS = {
    "one node": {
        "shifted padding": Fault(_shifted_padding, ("Conv",), suits=_is_padded),
        "mirrored filter": Fault(_operand(1, lambda w: w.flip(3)), ("Conv",), suits=_is_padded),
        "average for maximum": Fault(_average, ("MaxPool",)),
        "leaky ReLU": Fault(_leaky, ("Relu",)),
        "dropped bias": Fault(_NO_BIAS, ("Conv", "Gemm"), suits=_has_bias),
        "dropped recurrent bias": Fault(_operand(3, _scaled(0)), ("LSTM",)),
        "another epsilon": Fault(_with(epsilon=1e-3), _NORMS),
        "another momentum": Fault(_with(momentum=0.99), ("BatchNormalization",), "train"),
        "unbiased variance": Fault(_unbiased, ("LayerNormalization",)),
        "swapped gates": Fault(_operand(1, _swapped_gates), ("LSTM",)),
        "reversed sequence": Fault(_operand(0, lambda x: x.flip(0)), ("LSTM",)),
        "the other GELU": Fault(_with(approximate="tanh"), ("Gelu",)),
        "softmax over another axis": Fault(_with(axis=2), ("Softmax",)),
        "weight times 1.001": Fault(_operand(1, _scaled(1.001)), _WEIGHTED),
        "weight gradient times 1.001": Fault(_operand(1, _steeper), _WEIGHTED, "train"),
        "input gradient times 1.001": Fault(_operand(0, _steeper), _WEIGHTED, "train"),
    },
    "fusion": {
        "Conv, Relu: dropped bias": _fusion("Conv* Relu", _NO_BIAS, "googlenet"),
        "Conv, Relu, MaxPool: weight times 1.01": _fusion(
            "Conv* Relu MaxPool", _operand(1, _scaled(1.01)), "googlenet"
        ),
        "Add, Relu: slope of 0.01": _fusion(
            "Add Relu*", partial(_leaky, alpha=0.01), "resnet50", "resnet20"
        ),
        "Conv, batch norm, Relu: another epsilon": _fusion(
            "Conv BatchNormalization* Relu", _with(epsilon=1e-2), "resnet20", mode="train"
        ),
        "MatMul, Add, Gelu: the other GELU": _fusion(
            "MatMul Add Gelu*", _with(approximate="tanh"), "transformer"
        ),
        "Add, layer norm: another epsilon": _fusion(
            "Add LayerNormalization*", _with(epsilon=1e-3), "transformer"
        ),
        "MatMul, Softmax, MatMul: scores times 1.01": _fusion(
            "MatMul Softmax* MatMul", _operand(0, _scaled(1.01)), "transformer"
        ),
    },
    "beside large values": {
        "masked logits times 1.01": _beside_large("Where", _scaled(1.01)),
        "scores under an additive mask, plus 0.01": _beside_large("Add", lambda y: y + 0.01),
        "scores beside boxes, negated": _beside_large("Concat", lambda y: y * -1),
        "small channels of a convolution times 1.01": _beside_large("Conv", _scaled(1.01)),
        "small features of a dense layer set to zero": _beside_large("Gemm", _scaled(0)),
        "a small sample times 1.01": _beside_large("Mul", _scaled(1.01)),
    },
    "wiring in backward": {
        "no gradient through a skip connection": _edge(
            "Relu", "Add", _detached, "resnet50", "resnet20"
        ),
        "a branch's gradient mirrored": _edge(
            "Relu", "Concat", partial(_gradient_flipped, axis=3), "googlenet"
        ),
        "another sample's gradient": _edge(
            "Relu", "Conv", partial(_gradient_flipped, axis=0), "resnet20"
        ),
        "a gradient 1.01 times too large": _edge(
            "BatchNormalization", "Add", partial(_steeper, excess=0.01), "resnet50"
        ),
        "a gradient added twice": _edge(
            "LayerNormalization", "Add", partial(_steeper, excess=1), "transformer"
        ),
        "ReLU's mask left out": _fusion(
            "BatchNormalization Relu*", _unmasked, "resnet20", mode="train"
        ),
    },
}
KINDS = {name: fault for family in FAULTS.values() for name, fault in family.items()}
