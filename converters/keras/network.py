"""The `keras.Model` that holds a graph's weights and walks its nodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.shapes import GATES

from .recurrent import layer_for
from .table import OPERATORS

_LARGEST_LITERAL = 16


class Network(keras.Model):
    """A model that takes a list of the graph's inputs, and returns a list of its outputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(autocast=False)
        self.seeds = keras.random.SeedGenerator() if graph.nodes_of("Dropout") else None
        parameters, state = set(graph.parameters), set(graph.state)
        read = state.union(*(node.inputs for node in graph.nodes), graph.outputs)
        leaves = {}
        for name, array in graph.weights.items():
            if name in state or (name in read and _is_argument(array)):
                leaves[name] = self._variable(array, trainable=name in parameters)
            elif name in read:
                leaves[name] = _constant(array)
        self.walk = _Walk(graph, leaves, self.seeds)
        # As in Keras: under TensorFlow, cuDNN's recurrent kernels rule XLA out.
        self.has_cudnn_layers = bool(graph.nodes_of("LSTM") or graph.nodes_of("GRU"))
        self.built = True

    def _variable(self, array: Array, trainable: bool) -> keras.Variable:
        def initial(shape: Sequence[int], dtype: str) -> Any:
            return keras.ops.convert_to_tensor(np.array(array, order="C"), dtype)

        return self.add_weight(array.shape, initial, array.dtype.name, trainable=trainable)

    def handles(self) -> dict[str, keras.Variable]:
        return {name: self.walk.leaves[name] for name in self.walk.graph.state}

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        return self.walk(inputs)


def _is_argument(array: Array) -> bool:
    """Whether to hand a constant to JAX at each call. Large literals take XLA long to compile."""
    return bool(keras.config.backend() == "jax" and array.size > _LARGEST_LITERAL)


def _constant(array: Array) -> Any:
    """Make a constant.

    If traced it stays an array, a literal that Grappler and oneDNN can repack.
    """
    array = np.array(array, order="C")
    is_traced = keras.config.backend() != "torch"
    return array if is_traced else keras.ops.convert_to_tensor(array, array.dtype.name)


class _Walk:
    """Evaluates the nodes in order.

    It is kept apart from the model, which would take the recurrent layers' placeholders for
    weights.
    """

    def __init__(self, graph: Graph, leaves: dict[str, Any], seeds: Any) -> None:
        self.graph, self.leaves, self._seeds = graph, leaves, seeds
        self._nodes = [self._equipped(node) for node in graph.nodes]
        last_reads = {name: at for at, node in enumerate(graph.nodes) for name in node.inputs}
        self._spent: list[list[str]] = [[] for _ in graph.nodes]
        for name in last_reads.keys() - set(graph.outputs):
            self._spent[last_reads[name]].append(name)
        self._updated = set(graph.buffers).intersection(
            name for node in graph.nodes_of("BatchNormalization") for name in node.inputs[3:]
        )

    def _equipped(self, node: Node) -> Node:
        """Give the node the objects that cannot be created during a trace."""
        if node.op == "Dropout":
            return replace(node, attributes=node.attributes | {"seeds": self._seeds})
        if node.op in GATES:
            layer = layer_for(node, self.graph.types)
            return replace(node, attributes={"layer": layer, "cell": bool(node.extra_outputs)})
        return node

    def _value(self, name: str, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return keras.ops.convert_to_tensor(leaf, leaf.dtype.name)
        is_read_only = isinstance(leaf, keras.Variable) and name not in self._updated
        return leaf.value if is_read_only else leaf

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = {name: self._value(name, leaf) for name, leaf in self.leaves.items()}
        values.update(zip(self.graph.inputs, inputs, strict=True))
        for node, spent in zip(self._nodes, self._spent, strict=True):
            made = OPERATORS.apply(node, [values[name] for name in node.inputs], self.graph.types)
            values.update(zip(node.outputs, made if node.extra_outputs else [made], strict=True))
            for name in spent:  # under PyTorch, this frees them
                del values[name]
        return [values[name] for name in self.graph.outputs]
