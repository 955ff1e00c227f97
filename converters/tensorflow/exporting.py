"""Exports a graph as a SavedModel that can be trained, with a serving signature."""

from collections import namedtuple
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from samegraph.exporting.contracts import Written
from samegraph.exporting.graphs import with_channels_last_inside
from samegraph.exporting.naming import Namer
from samegraph.graph.model import Graph
from samegraph.graph.passes.modes import for_inference, pruned
from samegraph.graph.passes.splits import with_splits

from .context import ConversionContext
from .passes import with_dense_layers
from .table import OPERATORS

# Eigen's forms use only the operators that every build of TensorFlow has, each with a gradient.
_CONTEXT = ConversionContext("nhwc", training=True, kernels="Eigen", threads=1, has_cudnn=False)

_INSTRUCTIONS = """
This folder is a SavedModel. The model takes its inputs by position, and returns a tensor, or a
named tuple if it has several outputs. Its `serving_default` signature goes by name.

```python
import tensorflow as tf

model = tf.saved_model.load(".")
tensors = [tf.constant(array) for array in inputs]
outputs = model(*tensors)
```

`model.weights` has the variables by their original names, with filters as HWIO and dense weights as
input by output. `training` switches batch norm and dropout, whose rates are the variable
`model.dropout_rates`. One training step, with an example loss:

```python
with tf.GradientTape() as tape:
    outputs = model(*tensors, training=True)
    loss = tf.reduce_mean(tf.square(<output> - 1))
variables = model.trainable_variables
gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
for variable, gradient in zip(variables, gradients):
    variable.assign_sub(1e-3 * gradient)
```
"""


def write(graph: Graph, folder: Path) -> Written:
    graph, layout = with_channels_last_inside(OPERATORS.lower(graph))
    graph = _CONTEXT.given_to(pruned(with_splits(with_dense_layers(graph))))
    inputs = Namer("training").identifiers(graph.inputs)
    outputs = Namer().identifiers(graph.outputs)
    variables = {
        name: tf.Variable(graph.weights[name], name=new, trainable=name in graph.parameters)
        for name, new in Namer().identifiers(graph.state).items()
    }
    rates = [node.attributes["ratio"] for node in graph.nodes_of("Dropout")]
    # These attributes follow TensorFlow Hub's interface for reusable SavedModels.
    model = tf.train.Checkpoint(
        weights=dict(variables),
        variables=list(variables.values()),
        trainable_variables=[variables[name] for name in graph.parameters],
        dropout_rates=tf.Variable(rates, dtype=tf.float32, name="dropout_rates", trainable=False),
    )
    named_tuple: Any = namedtuple("Outputs", outputs.values())  # type: ignore[misc]

    def run(tensors: tuple[tf.Tensor, ...], training: bool) -> list[tf.Tensor]:
        chosen = _with_rates(graph, model.dropout_rates) if training else for_inference(graph)
        leaves = {k: tf.constant(x) for k, x in chosen.weights.items() if k not in variables}
        leaves |= variables | dict(zip(graph.inputs, tensors, strict=True))
        return OPERATORS.evaluate(chosen, leaves)

    @tf.function(autograph=False)
    def call(*tensors: tf.Tensor, training: bool = False) -> Any:
        made = run(tensors, training)
        return named_tuple(*made) if len(made) > 1 else made[0]

    @tf.function(autograph=False)
    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(outputs.values(), tf.nest.flatten(call(*tensors)), strict=True))

    specs = [
        tf.TensorSpec(graph.types[k].shape, graph.types[k].dtype, x) for k, x in inputs.items()
    ]
    for training in (False, True):
        call.get_concrete_function(*specs, training=training)
    model.__call__ = call
    tf.saved_model.save(model, str(folder), signatures=serve.get_concrete_function(*specs))
    return Written(inputs, outputs, {name: name for name in graph.state}, _INSTRUCTIONS, layout)


def _with_rates(graph: Graph, rates: tf.Variable) -> Graph:
    """Make each Dropout read its rate from the variable."""
    nodes = list(graph.nodes)
    positions = [index for index, node in enumerate(nodes) if node.op == "Dropout"]
    for count, index in enumerate(positions):
        rate = tf.cast(rates[count], graph.types[nodes[index].output].dtype)
        nodes[index] = replace(nodes[index], attributes={"ratio": rate})
    return replace(graph, nodes=tuple(nodes))
