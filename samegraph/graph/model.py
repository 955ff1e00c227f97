"""The canonical graph: plain data and NumPy arrays, with every shape and default resolved."""

import math
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")


@dataclass(frozen=True)
class Node:
    """One operator. docs/architecture.md lists the operators and their attributes."""

    name: str
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    """In an order in which they can run."""
    types: dict[str, TensorType]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Arrays = field(default_factory=dict)
    """Parameters, buffers, and constants: those that are neither."""
    parameters: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    loss: str | None = None
    """The output to differentiate. A graph without one is an inference graph."""

    @property
    def training(self) -> bool:
        return self.loss is not None

    @property
    def state(self) -> tuple[str, ...]:
        """The weights that training changes."""
        return self.parameters + self.buffers

    @property
    def batch_size(self) -> int:
        return self.types[self.inputs[0]].shape[0]

    @property
    def parameter_count(self) -> int:
        return sum(self.types[name].size for name in self.parameters)

    def nodes_of(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]
