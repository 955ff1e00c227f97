"""Folds batch norm into the convolution before it, as whoever deploys a network does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samegraph.graph.edges import readings
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.graph.passes.modes import pruned


def with_norms_folded(graph: Graph) -> Graph:
    """The convolution takes over the norm's output, and its shift's name for a bias."""
    pairs = foldable_pairs(graph)
    if not pairs:
        return graph
    weights, folded = dict(graph.weights), {}
    for conv, norm in pairs:
        epsilon = norm.attributes["epsilon"]
        filters, bias = folded_weights(conv.inputs[1:], norm.inputs[1:], graph.weights, epsilon)
        weights |= {conv.inputs[1]: filters, norm.inputs[2]: bias}
        inputs = (*conv.inputs[:2], norm.inputs[2])
        folded[norm.output] = replace(conv, inputs=inputs, output=norm.output)
    nodes = tuple(folded.get(node.output, node) for node in graph.nodes)
    return pruned(replace(graph, nodes=nodes, weights=weights))


def foldable_pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """Each convolution and batch norm whose tensors in between, and weights, nothing else reads."""
    uses = readings(graph)
    convolutions = {node.output: node for node in graph.nodes_of("Conv")}
    return [
        (conv, norm)
        for norm in graph.nodes_of("BatchNormalization")
        if not norm.attributes["training"]
        and (conv := convolutions.get(norm.inputs[0]))
        and all(name in graph.weights for name in conv.inputs[1:] + norm.inputs[1:])
        and uses[conv.output] == uses[conv.inputs[1]] == uses[norm.inputs[2]] == 1
    ]


def folded_weights(
    of_conv: Sequence[str], of_norm: Sequence[str], weights: Arrays, epsilon: float
) -> tuple[Array, Array]:
    """The filters and bias that stand for a convolution and a batch norm, given their weights."""
    scale, shift, mean, variance = (weights[name].astype(np.float64) for name in of_norm)
    filters, *bias = (weights[name] for name in of_conv)
    factor = scale / np.sqrt(variance + epsilon)
    by_filter = factor.astype(filters.dtype).reshape(-1, *(1,) * (filters.ndim - 1))
    return filters * by_filter, (shift + factor * (sum(bias) - mean)).astype(filters.dtype)
