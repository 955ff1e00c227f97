from dataclasses import dataclass, field
from typing import Any

from samegraph.graph.model import Array
from samegraph.graph.operators import OperatorTable

OPERATORS = OperatorTable("ONNX Runtime")


@dataclass(frozen=True)
class Call:
    """What an operator returns: an ONNX node that has yet to be given its names."""

    op_type: str
    operands: tuple[str | Array, ...]
    """Tensors by name, or constants by value."""
    attributes: dict[str, Any] = field(default_factory=dict)
    saved_outputs: int = 0
    """Further outputs, which only the gradient reads."""
