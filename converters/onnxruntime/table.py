"""One table for inference, and one for the operators that the gradient builder gets right."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array
from samegraph.graph.operators import Condition, Operator, OperatorTable

INFERENCE = OperatorTable("ONNX Runtime")
TRAINING = OperatorTable("ONNX Runtime training")
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Call:
    """What an operator returns: an ONNX node that has yet to be given its names."""

    op_type: str
    operands: tuple[str | Array | None, ...]
    """Tensors by name, constants by value, and None for one that is left out."""
    attributes: dict[str, Any] = field(default_factory=dict)
    saved_outputs: int = 0
    """Outputs after the first that the graph does not read, though the gradient may."""
    domain: str = ""
    skipped_outputs: int = 0
    """Outputs that come before the one that the graph reads, such as TopK's values."""


def in_both(op: str, when: Condition | None = None) -> Callable[[Operator], Operator]:
    return lambda function: TRAINING.register(op, when)(INFERENCE.register(op, when)(function))


def unchanged(op_type: str) -> Callable[..., Call]:
    return lambda *operands, **attributes: Call(op_type, operands, attributes)


def settled(tensor: Tensor) -> Tensor:
    """Renames the operator that a rewrite ends in, which would else be rewritten for ever."""
    if tensor.producer:
        tensor.producer.op = f"Settled{tensor.producer.op}"
    return tensor
