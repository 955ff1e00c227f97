"""TensorFlow gets a channels-last function to trace, in the patterns that Grappler fuses."""

import tensorflow as tf

from samegraph.contracts import Program, Source, Target
from samegraph.graph.layout import channels_last
from samegraph.graph.model import Graph
from samegraph.graph.tags import tag

from . import (  # noqa: F401 (they register their operators)
    broadcasting,
    convolutions,
    dense,
    elementwise,
    norms,
    pools,
    recurrent,
    tensors,
)
from .table import OPERATORS


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    return ("nhwc",)


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = OPERATORS.lower(graph)
    graph, layout = channels_last(graph)
    # For inference the weights are constants, which Grappler and oneDNN can fold and repack.
    trained = graph.state if graph.training else ()
    parameters = set(graph.parameters)
    with tf.device("/GPU:0" if target.device == "cuda" else "/CPU:0"):
        variables = {
            name: tf.Variable(graph.weights[name], trainable=name in parameters) for name in trained
        }

    def network(*inputs: tf.Tensor) -> list[tf.Tensor]:
        leaves = dict(zip(graph.inputs, inputs, strict=True))
        for name, array in graph.weights.items():
            leaves[name] = variables[name] if name in variables else tf.constant(array)
        return OPERATORS.evaluate(graph, leaves, scope=lambda index, _: tf.name_scope(tag(index)))

    return Program(graph, network, variables, layout, data_format="nhwc")
