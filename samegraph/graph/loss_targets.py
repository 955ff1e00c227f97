"""The targets of a loss: the inputs of a training graph that only the loss reads."""

from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import Shape


class Targets:
    """Creates a loss's targets, and records their names and ranges."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self.names: list[str] = []
        self.ranges: dict[str, int] = {}

    def new(self, name: str, kind: TensorType) -> Tensor:
        """Add an input of any type."""
        self.names.append(self._builder.fresh_name(name))
        return self._builder.leaf(self.names[-1], kind)

    def labels(self, name: str, shape: Shape, classes: int) -> Tensor:
        """Add an input of integers from 0 to `classes - 1`."""
        labels = self.new(name, TensorType(shape, "int64"))
        self.ranges[labels.name] = classes
        return labels
