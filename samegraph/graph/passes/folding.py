"""Folds batch norm into the convolution before it, as is usual for deployment."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samegraph.graph.edges import use_counts
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.graph.passes.modes import pruned


def with_norms_folded(graph: Graph) -> Graph:
    """Fold every batch norm of `foldable_pairs` into its convolution.

    The convolution takes over the norm's output, and its bias takes the name of the norm's shift.
    """
    pairs = foldable_pairs(graph)
    if not pairs:
        return graph
    weights = dict(graph.weights)
    folded = {}
    for conv, norm in pairs:
        epsilon = norm.attributes["epsilon"]
        filters, bias = folded_weights(conv.inputs[1:], norm.inputs[1:], graph.weights, epsilon)
        weights |= {conv.inputs[1]: filters, norm.inputs[2]: bias}
        inputs = (*conv.inputs[:2], norm.inputs[2])
        folded[norm.output] = replace(conv, inputs=inputs, output=norm.output)
    nodes = tuple(folded.get(node.output, node) for node in graph.nodes)
    return pruned(replace(graph, nodes=nodes, weights=weights))


def foldable_pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """List each convolution and inference batch norm that can be folded.

    Nothing else may read the tensor between them, or the weights that folding overwrites.
    """
    uses = use_counts(graph)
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
    """Compute the folded filters and bias, given the names of the two layers' weights."""
    scale, shift, mean, variance = (weights[name].astype(np.float64) for name in of_norm)
    filters, *bias = (weights[name] for name in of_conv)
    factor = scale / np.sqrt(variance + epsilon)
    by_filter = factor.astype(filters.dtype).reshape(-1, *(1,) * (filters.ndim - 1))
    return filters * by_filter, (shift + factor * (sum(bias) - mean)).astype(filters.dtype)
