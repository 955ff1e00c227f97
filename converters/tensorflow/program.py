"""From a lowered graph to its variables and the function that a runner traces."""

import tensorflow as tf

from samegraph.backends.contracts import Program
from samegraph.config.settings import Target
from samegraph.graph.model import Graph
from samegraph.graph.passes.layout import channels_last, filters_last
from samegraph.graph.passes.precision import mixed
from samegraph.graph.passes.splits import with_splits
from samegraph.graph.tags import tag

from .context import ConversionContext
from .passes import with_dense_layers, with_moves_folded
from .table import OPERATORS

_LARGEST_CONSTANT = 16 * 2**20


def program_of(graph: Graph, target: Target, kernels: str) -> Program:
    graph, layout = (filters_last if target.data_format == "nchw" else channels_last)(graph)
    graph = with_splits(with_moves_folded(with_dense_layers(mixed(graph, target.precision))))
    has_cudnn = kernels == "GPU" and target.device != "mps"
    setting = ConversionContext(
        target.data_format, graph.training, kernels, target.threads, has_cudnn
    )
    graph = setting.given_to(graph)
    trained = graph.state if graph.training else ()
    parameters = set(graph.parameters)
    # The caller's scope may say which one.
    with tf.device("/device:CPU:*" if target.device == "cpu" else "/device:GPU:*"):
        variables = {
            name: tf.Variable(graph.weights[name], trainable=name in parameters) for name in trained
        }
        held = {x: tf.identity(graph.weights[x]) for x in _captured(graph).difference(trained)}
    held |= variables

    def network(*inputs: tf.Tensor) -> list[tf.Tensor]:
        leaves = dict(zip(graph.inputs, inputs, strict=True))
        for name, array in graph.weights.items():
            leaves[name] = held[name] if name in held else tf.constant(array)
        return OPERATORS.evaluate(graph, leaves, scope=lambda index, _: tf.name_scope(tag(index)))

    return Program(graph, network, variables, layout, target.data_format)


def _captured(graph: Graph) -> set[str]:
    """Find the large tables and dense weights to keep outside the function.

    Other frozen weights are constants, which oneDNN packs once but Grappler copies over and over.
    These are no slower outside.
    """
    weight_index = {"Gather": 0, "Gemm": 1, "MatMul": 1}
    read = (x.inputs[weight_index[x.op]] for x in graph.nodes if x.op in weight_index)
    return {x for x in read if x in graph.weights and graph.weights[x].nbytes > _LARGEST_CONSTANT}
