"""The canonical graph: plain data and NumPy arrays, with every shape and default resolved."""

import math
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
LARGE_WEIGHTS = 50_000_000
"""From this many stored values on, the reference holds one node's weights in memory at a time."""


@dataclass(frozen=True)
class TensorType:
    """A tensor's fixed shape and its dtype."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        """Whether the dtype is a floating-point one."""
        return "float" in self.dtype


@dataclass(frozen=True)
class Node:
    """One operator. docs/development/canonical-graph.md lists them, with their attributes."""

    name: str
    """The name of the ONNX node that it came from. Several nodes may share it."""
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any] = field(default_factory=dict)
    extra_outputs: tuple[str, ...] = ()
    """Outputs after the first: an LSTM's last cell state, or the later parts of a Split."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of all its outputs."""
        return (self.output, *self.extra_outputs)


@dataclass(frozen=True)
class Graph:
    """A model at fixed shapes, in the operators that every converter takes."""

    nodes: tuple[Node, ...]
    """In topological order."""
    types: dict[str, TensorType]
    """The shape and dtype of every tensor, by name."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Arrays = field(default_factory=dict)
    """All stored arrays. Those not listed in `parameters` or `buffers` are constants."""
    parameters: tuple[str, ...] = ()
    """The weights that the optimiser updates."""
    buffers: tuple[str, ...] = ()
    """The weights that training changes without a gradient: batch norm's running statistics."""
    loss: str | None = None
    """The output to differentiate. A graph without one is an inference graph."""
    targets: tuple[str, ...] = ()
    """The last inputs, which only the loss reads."""
    ranges: dict[str, int] = field(default_factory=dict)
    """For an integer input, the number of valid values (such as a vocabulary size), if known."""
    unsupported_reason: str | None = None
    """Why the model cannot be expressed in canonical operators, or None if it can.

    Such a graph has only its inputs and output names. If it is a training graph, it also has the
    PyTorch module's weights and the loss.
    """
    stored_dtypes: dict[str, str] = field(default_factory=dict)
    """For a quantised or half-precision file, the real dtypes of the tensors held as float32.

    Only the reference evaluates such a graph. A backend must run the file itself.
    """

    assumed_values: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The inputs whose values decided a branch or a shape. The graph is wrong for other values."""

    @property
    def training(self) -> bool:
        """Whether this is a training graph, that is, one with a loss."""
        return self.loss is not None

    @property
    def state(self) -> tuple[str, ...]:
        """The weights that training changes."""
        return self.parameters + self.buffers

    @property
    def model_inputs(self) -> tuple[str, ...]:
        """The inputs without the loss's targets."""
        return self.inputs[: len(self.inputs) - len(self.targets)]

    @property
    def model_outputs(self) -> tuple[str, ...]:
        """The outputs without the loss."""
        return tuple(name for name in self.outputs if name != self.loss)

    @property
    def activation_count(self) -> int:
        """The number of elements in all the nodes' first outputs."""
        return sum(self.types[node.output].size for node in self.nodes)

    @property
    def parameter_count(self) -> int:
        """The number of trainable elements."""
        return sum(self.types[name].size for name in self.parameters)

    @property
    def weight_count(self) -> int:
        """The number of elements in all stored arrays."""
        return sum(array.size for array in self.weights.values())

    def nodes_of(self, op: str) -> list[Node]:
        """List the nodes of one operator."""
        return [node for node in self.nodes if node.op == op]
