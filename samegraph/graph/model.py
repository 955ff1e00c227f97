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
        return "float" in self.dtype


@dataclass(frozen=True)
class Node:
    """One operator. docs/development/architecture.md lists the operators and their attributes."""

    name: str
    """That of the ONNX node it came from, which may have become several."""
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any] = field(default_factory=dict)
    extra_outputs: tuple[str, ...] = ()
    """Outputs after the first. Only an LSTM has one: its last cell state."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output, *self.extra_outputs)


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
    targets: tuple[str, ...] = ()
    """The last inputs, which only the loss reads."""
    ranges: dict[str, int] = field(default_factory=dict)
    """How many values an integer input may take, where the graph shows it."""
    unsupported_reason: str | None = None
    """Why the file has no canonical form. Such a graph has inputs and output names, and no more.

    One that trains also has a module's weights and its loss.
    """

    @property
    def training(self) -> bool:
        return self.loss is not None

    @property
    def state(self) -> tuple[str, ...]:
        """The weights that training changes."""
        return self.parameters + self.buffers

    @property
    def model_inputs(self) -> tuple[str, ...]:
        return self.inputs[: len(self.inputs) - len(self.targets)]

    @property
    def model_outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name != self.loss)

    @property
    def activation_count(self) -> int:
        return sum(self.types[node.output].size for node in self.nodes)

    @property
    def parameter_count(self) -> int:
        return sum(self.types[name].size for name in self.parameters)

    def nodes_of(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]
