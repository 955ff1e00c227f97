"""The interfaces of the plug-ins that write an exported model and load it back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.passes.layout import Layout


@dataclass(frozen=True)
class Written:
    """What a writer has made. Each dict maps the graph's names to the exported model's."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: dict[str, str]
    """The parameters and buffers, as `layout.store` names them."""
    instructions: str
    """Markdown for the README: a code block that runs the model, and one that trains it.

    The code reads a list of NumPy arrays, `inputs`, and sets `outputs`. `<output>` stands for one
    floating-point output.
    """
    layout: Layout = field(default_factory=Layout)
    """How the weights are rearranged. Inputs and outputs never are."""


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of an exported model."""

    name: str
    original_name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Signature:
    """An exported model's inputs and outputs in order, and its weights' names by original name."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    weights: dict[str, str]


def signature_of(graph: Graph, written: Written) -> Signature:
    """Describe the model that was written from this graph."""

    def described(names: dict[str, str]) -> list[TensorInfo]:
        types = graph.types
        return [TensorInfo(new, x, types[x].shape, types[x].dtype) for x, new in names.items()]

    return Signature(described(written.inputs), described(written.outputs), written.weights)


class LoadedModel(ABC):
    """An exported model, loaded from its files as its README says. Weights go by exported name."""

    biased_running_variance = True
    """Whether batch norm's running variance divides by n rather than by n - 1."""

    @abstractmethod
    def weights(self) -> Arrays:
        """Copies of the weights."""

    @abstractmethod
    def assign(self, weights: Arrays) -> None:
        """Overwrite these weights."""

    @abstractmethod
    def infer(self, inputs: list[Array]) -> list[Array]:
        """Run the model in inference mode."""

    @abstractmethod
    def switch_dropout_off(self) -> list[float]:
        """Set every dropout rate to zero, and return the rates as they were."""

    @abstractmethod
    def forward(self, inputs: list[Array]) -> list[Array]:
        """Run the model in training mode."""

    @abstractmethod
    def backward(self, output_gradients: dict[int, Array]) -> Arrays:
        """The gradients of all trainable weights, given those of some outputs, by position."""


class WriterModule(Protocol):
    """`converters/NAME/exporting.py`."""

    def write(self, graph: Graph, folder: Path) -> Written:
        """Write the model into an empty folder, or raise `Unsupported`.

        The graph has no loss, but still has its dropout and its batch norm in training mode.
        """


class LoaderModule(Protocol):
    """`runners/NAME/exported.py`."""

    def load(self, folder: Path, signature: Signature) -> LoadedModel:
        """Load the model that the framework's writer has put in the folder."""
