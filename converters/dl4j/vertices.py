"""The vertices of a ComputationGraph, as its builder takes them."""

from dataclasses import dataclass
from typing import Any

from jpype import JArray, JClass, JInt

from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.shapes import Shape

from ..retired import fixed_number, is_trained


def java(name: str) -> Any:
    return JClass(f"org.deeplearning4j.nn.conf.{name}")


def ints(numbers: Any) -> Any:
    return JArray(JInt)(list(numbers))


def stored(shape: Shape) -> Shape:
    """Return the shape that Deeplearning4j holds: activations have at least two axes."""
    return (1,) * (2 - len(shape)) + shape


@dataclass(frozen=True)
class Vertex:
    net: "Net"
    shape: Shape
    name: str | None = None
    leaf: str | None = None
    """An input or weight of the graph, which has no vertex until one reads it."""

    @property
    def number(self) -> float | None:
        return fixed_number(self.net.graph, self.leaf)

    def into(
        self, made: Any, *others: "Vertex", shape: Shape | None = None, **weights: Any
    ) -> "Vertex":
        return self.net.add(
            made, [self, *others], self.shape if shape is None else shape, **weights
        )

    def reshape(self, shape: Shape) -> "Vertex":
        return self.into(java("graph.ReshapeVertex")(ints(stored(shape))), shape=shape)


class Net:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        settings = java("NeuralNetConfiguration$Builder")()
        settings.activation(JClass("org.nd4j.linalg.activations.Activation").IDENTITY)
        self._builder = settings.graphBuilder().validateOutputLayerConfig(False)
        self.inputs: dict[str | None, Shape] = {}
        """The inputs to feed, in order. The key `None` stands for a constant 1."""
        self.parameters: dict[str, list[tuple[str, bool]]] = {}
        self._leaves: dict[str | None, str] = {}
        self._made: list[Vertex] = []
        self.may_overwrite = False
        """Whether the operator at hand may work in place."""

    def add(
        self,
        made: Any,
        inputs: list[Vertex],
        shape: Shape,
        is_transposed: bool = False,
        **weights: Vertex,
    ) -> Vertex:
        """Add the vertex or layer `made`. `weights` go by that layer's names for them."""
        names = [self.name_of(vertex) for vertex in inputs]
        name = f"vertex{len(self._made)}"
        is_layer = isinstance(made, java("layers.Layer"))
        (self._builder.addLayer if is_layer else self._builder.addVertex)(name, made, *names)
        for key, weight in weights.items():
            if weight.leaf not in self.graph.weights:
                raise Unsupported("Deeplearning4j's layers cannot take weights that are computed")
            locations = self.parameters.setdefault(weight.leaf, [])
            if locations and self.graph.training:
                raise Unsupported(f"Deeplearning4j's layers cannot share {weight.leaf} in training")
            locations.append((f"{name}_{key}", is_transposed and key == "W"))
        self._made.append(Vertex(self, shape, name))
        return self._made[-1]

    def name_of(self, vertex: Vertex) -> str:
        if vertex.leaf is None:
            return str(vertex.name)
        if vertex.leaf not in self._leaves and is_trained(self.graph, vertex.leaf):
            # Only a layer can hold a parameter, and this one's output is its weights.
            size = self.graph.types[vertex.leaf].size
            one = Vertex(self, (1, 1), self._input(None, ()))
            holder = java("layers.DenseLayer$Builder")().hasBias(False).nIn(1).nOut(size).build()
            row = one.into(holder, shape=(1, size), W=vertex)
            self._leaves[vertex.leaf] = self.name_of(row.reshape(vertex.shape))
        return self._input(vertex.leaf, vertex.shape)

    def _input(self, leaf: str | None, shape: Shape) -> str:
        if leaf not in self._leaves:
            self._leaves[leaf] = f"input{len(self.inputs)}"
            self.inputs[leaf] = stored(shape)
            self._builder.addInputs(self._leaves[leaf])
        return self._leaves[leaf]

    def configuration(self, outputs: list[Vertex]) -> Any:
        return self._builder.setOutputs(*map(self.name_of, outputs)).build()
