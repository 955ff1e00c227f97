"""Builds a graph as a Functional model, from only Keras's own layers and operations.

A node that has weights of its own becomes the usual layer, such as `Conv2D`. Every other node is
the converter's implementation, called on symbolic tensors.
"""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from samegraph.exporting.naming import Namer
from samegraph.graph.edges import use_counts
from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.padding import spans
from samegraph.graph.shapes import GATES

from .recurrent import layer_for
from .table import OPERATORS
from .windows import LAST, filled, padded

# Keras names each operation after its kind, as in `add_1`, and no layer may have the same name.
_OPERATION_NAMES = rf"({'|'.join([*dir(ops), *dir(ops.image), 'get_item'])})(_\d+)?"
# Smaller constants are part of the model's JSON, and larger ones are frozen weights.
_LARGEST_LITERAL = 2**16
_ZEROS = {"kernel_initializer": "zeros"}


class FunctionalBuilder:
    """Builds `model` from a lowered, channels-last graph, and records the names that it gives."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, use_counts(graph)
        self._namer = Namer(_OPERATION_NAMES)
        # A Functional model cannot have an input that no output depends on.
        self.inputs = self._namer.identifiers(name for name in graph.inputs if self._uses[name])
        self.outputs = self._namer.identifiers(graph.outputs)
        self.weights: dict[str, str] = {}
        """Where each parameter and buffer is, as LAYER/VARIABLE."""
        self._values: dict[str, Any] = {}
        self._zero: Any = None
        inputs = [self._input(name, new) for name, new in self.inputs.items()]
        for node in graph.nodes:
            made = self._node(node)
            self._values.update(
                zip(node.outputs, made if node.extra_outputs else [made], strict=True)
            )
        outputs = [
            layers.Identity(name=new, dtype=graph.types[name].dtype)(self._symbolic(name))
            for name, new in self.outputs.items()
        ]
        self.model = keras.Model(_unwrapped(inputs), _unwrapped(outputs), name="model")

    def _input(self, name: str, new: str) -> keras.KerasTensor:
        kind = self._graph.types[name]
        tensor = keras.Input(batch_shape=kind.shape, dtype=kind.dtype, name=new)
        # Keras does not check the batch size, but this reshape fails for any other.
        self._values[name] = ops.reshape(tensor, kind.shape)
        return tensor

    def _node(self, node: Node) -> Any:
        if node.op in GATES:
            return self._recurrent(node)
        if node.op == "BatchNormalization":
            return self._batch_norm(node)
        if node.op == "Dropout":
            layer = layers.Dropout(node.attributes["ratio"], **self._settings("dropout", node))
            return layer(self._symbolic(node.inputs[0]))
        if node.op == "Conv" and has_conv_layer(self._graph, node, self._uses):
            return self._convolution(node)
        if node.op in ("MaxPool", "AveragePool"):
            return self._pool(node)
        if (made := self._with_own_weights(node)) is not None:
            return made
        # The converter's sums read attributes that symbolic tensors lack, so they are made here.
        if node.op == "Add":
            return self._sum(node)
        if node.op in ("Conv", "ConvTranspose", "Gemm") and len(node.inputs) == 3:
            bare = self._node(replace(node, inputs=node.inputs[:2]))
            return ops.add(bare, self._value(node.inputs[2]))
        return OPERATORS.apply(node, list(map(self._value, node.inputs)), self._graph.types)

    def _sum(self, node: Node) -> Any:
        """Broadcast all but a bias first, since TensorFlow fuses some other sums wrongly."""
        shape = self._graph.types[node.output].shape

        def operand(name: str) -> Any:
            own = self._graph.types[name].shape
            if own == shape or len(own) < 2:
                return self._value(name)
            return ops.broadcast_to(self._symbolic(name), shape)

        return ops.add(*map(operand, node.inputs))

    def _with_own_weights(self, node: Node) -> Any:
        """Call the usual layer for a node that shares its weights with no other, or return None."""
        if node.op == "Gather":
            return self._embedding(node)
        source, *weights = node.inputs
        if not (weights and self._are_own(*weights)):
            return None
        shapes = [self._graph.types[name].shape for name in weights]
        settings = node.attributes
        is_dense = node.op in ("Gemm", "MatMul") and not settings.get("transpose_b")
        if is_dense and len(shapes[0]) == 2 and shapes[1:] in ([], [shapes[0][1:]]):
            own = self._settings(weights[0], node) | _ZEROS
            layer = layers.Dense(shapes[0][1], use_bias=len(weights) == 2, **own)
        elif node.op == "LayerNormalization":
            own = self._settings(weights[0], node)
            layer = layers.LayerNormalization(epsilon=settings["epsilon"], **own)
        else:
            return None
        return self._called(layer, weights, self._symbolic(source))

    def _embedding(self, node: Node) -> Any:
        table, indices = node.inputs
        shape = self._graph.types[table].shape
        if not (self._are_own(table) and len(shape) == 2 and node.attributes["axis"] == 0):
            return None
        layer = layers.Embedding(*shape, "zeros", **self._settings(table, node))
        return self._called(layer, [table], self._symbolic(indices))

    def _convolution(self, node: Node) -> Any:
        source, kernel, *bias = node.inputs
        size, strides, dilations = (node.attributes[x] for x in ("kernel", "strides", "dilations"))
        groups, filters = node.attributes["groups"], node.attributes["filters"]
        window = spans(size, dilations)
        x, padding = padded(self._symbolic(source), window, strides, node.attributes["pads"], LAST)
        has_bias = bool(bias) and self._are_own(kernel, *bias)
        settings = self._settings(kernel, node) | {"data_format": LAST, "dilation_rate": dilations}
        settings |= {"use_bias": has_bias, "trainable": kernel in self._graph.parameters}
        if 1 < groups == x.shape[-1] and len(size) == 2 and strides[0] == strides[1]:
            layer = layers.DepthwiseConv2D(size, strides, padding, filters // groups, **settings)
        else:
            kind = layers.Conv2D if len(size) == 2 else layers.Conv3D
            layer = kind(filters, size, strides, padding, groups=groups, **settings | _ZEROS)
        if has_bias or not bias:
            return self._called(layer, [kernel, *bias], x)
        return ops.add(self._called(layer, [kernel], x), self._value(bias[0]))

    def _pool(self, node: Node) -> Any:
        """Call a pooling layer. Once loaded, Keras's pooling operations fail on JAX."""
        size, strides, pads = (node.attributes[key] for key in ("kernel", "strides", "pads"))
        x = self._symbolic(node.inputs[0])
        if node.attributes.get("count_pads") and any(pads):  # Keras would not count its own padding
            x, padding = filled(x, pads, LAST), "valid"
        else:
            x, padding = padded(
                x, size, strides, pads, LAST, -math.inf if node.op == "MaxPool" else 0
            )
        kind = getattr(layers, f"{node.op}ing{len(size)}D")
        return kind(size, strides, padding, LAST, **self._settings("pool", node))(x)

    def _batch_norm(self, node: Node) -> Any:
        source, scale, shift, *running = node.inputs
        is_own = self._are_own(scale, shift)
        layer = layers.BatchNormalization(
            momentum=node.attributes["momentum"],
            epsilon=node.attributes["epsilon"],
            center=is_own,
            scale=is_own,
            **self._settings(running[0], node),
        )
        if is_own:
            return self._called(layer, [scale, shift, *running], self._symbolic(source))
        normalised = self._called(layer, running, self._symbolic(source))
        return normalised * self._value(scale) + self._value(shift)

    def _recurrent(self, node: Node) -> Any:
        """Call Keras's layer. `has_recurrent_layers` says whether a graph's weights suit it."""
        graph = self._graph
        source, weights, first = node.inputs[0], list(node.inputs[1:4]), node.inputs[4:]
        has_bias = not _is_zero(graph, weights[2])
        template = layer_for(node, graph.types)
        settings = self._settings(node.op.lower(), node) | {"use_bias": has_bias}
        settings["trainable"] = weights[0] in graph.parameters
        layer = type(template).from_config(template.get_config() | settings)
        states = None
        if not all(_is_zero(graph, name) for name in first):
            states = [self._symbolic(name)[0] for name in first]
        x = ops.transpose(self._symbolic(source), (1, 0, 2))
        sequence, *last = self._called(layer, weights[: 2 + has_bias], x, initial_state=states)
        sequence = ops.expand_dims(ops.transpose(sequence, (1, 0, 2)), 1)
        return (sequence, ops.expand_dims(last[1], 0)) if node.extra_outputs else sequence

    def _are_own(self, *names: str) -> bool:
        return all(name in self._graph.parameters and self._uses[name] == 1 for name in names)

    def _settings(self, weight: str, node: Node) -> dict[str, Any]:
        """A layer's dtype, and its name: `conv1` for the weight `conv1.weight`."""
        name = self._namer.identifier(re.sub(r"\.(weight|running_mean)$", "", weight))
        return {"name": name, "dtype": self._graph.types[node.output].dtype}

    def _called(self, layer: layers.Layer, weights: list[str], x: Any, **keywords: Any) -> Any:
        """Call a new layer, and fill its variables with these weights, in order."""
        made = layer(x, **keywords)
        for name, variable in zip(weights, layer.weights, strict=True):
            variable.assign(np.array(self._graph.weights[name].reshape(variable.shape), order="C"))
            if name in self._graph.state:
                self.weights[name] = f"{layer.name}/{variable.name}"
        return made

    def _value(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._stored(name, self._graph.weights[name])
        return self._values[name]

    def _stored(self, name: str, array: Array) -> Any:
        """Make a tensor of a weight that no usual layer holds.

        Keras has no layer that only returns a weight, so it becomes the one row of an `Embedding`.
        """
        is_parameter = name in self._graph.parameters
        if not is_parameter and (array.size <= _LARGEST_LITERAL or array.dtype.kind != "f"):
            return ops.convert_to_tensor(np.array(array, order="C"), array.dtype.name)
        settings = {"name": self._namer.identifier(name), "dtype": array.dtype.name}
        layer = layers.Embedding(1, array.size, "zeros", trainable=is_parameter, **settings)
        return ops.reshape(self._called(layer, [name], self._symbolic_zero()), array.shape)

    def _symbolic(self, name: str) -> keras.KerasTensor:
        """The tensor as part of the model. Called on a constant, a layer would run at once."""
        value = self._value(name)
        if keras.backend.is_keras_tensor(value):
            return value
        zero = ops.reshape(self._symbolic_zero(), ())
        return ops.add(ops.cast(zero, self._graph.types[name].dtype), value)

    def _symbolic_zero(self) -> keras.KerasTensor:
        """An integer zero of the shape (1,), made from an input so that it is symbolic."""
        if self._zero is None:
            name = next(name for name in self.inputs if self._graph.types[name].size)
            first = ops.slice(ops.reshape(self._values[name], (-1,)), (0,), (1,))
            self._zero = ops.zeros_like(first, "int32")
        return self._zero


def has_conv_layer(graph: Graph, node: Node, uses: Counter[str]) -> bool:
    """Whether a layer can hold a Conv's filters, and takes its strides with its dilations."""
    kernel, settings = node.inputs[1], node.attributes
    is_held = uses[kernel] == 1 if kernel in graph.parameters else kernel in graph.weights
    return is_held and 1 in (max(settings["strides"]), max(settings["dilations"]))


def has_recurrent_layers(graph: Graph) -> bool:
    """Whether Keras's recurrent layers suit the graph. Each trains all its weights, or none."""
    uses = use_counts(graph)
    for node in graph.nodes:
        if node.op in GATES:
            held = node.inputs[1:3] if _is_zero(graph, node.inputs[3]) else node.inputs[1:4]
            trained = [name in graph.parameters for name in held]
            if any(trained) and not (all(trained) and all(uses[name] == 1 for name in held)):
                return False
    return True


def _is_zero(graph: Graph, name: str) -> bool:
    """Whether the tensor is a constant of zeros."""
    return name in graph.weights and name not in graph.state and not graph.weights[name].any()


def _unwrapped(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors
