"""How much a float32 sum rounds, by its length, and how long each node's sums are."""

import math
from collections.abc import Callable
from typing import Any

from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.norms import by_channel, moments
from samegraph.graph.flops import multiply_adds
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.graph.shapes import REDUCTIONS
from samegraph.parity.distance import LEAST_BOUND, ROUNDOFF
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC

_MARGIN = 4
# Gradients get a wider minimum bound: their terms cancel, which magnifies every earlier rounding.
_LEAST_FOR_GRADIENTS = 8 * LEAST_BOUND
# An extra factor for a batch of repeated samples: the copies round alike, so their errors add up.
_FOR_COPIES = 2
_LONG_SOFTMAX = 500
_TERMS_PER_LOST_ROUNDING = 200


def roundings(length: int, same_sign: bool = False) -> float:
    """The error, in roundings, of adding that many terms one by one.

    It grows with the square root of the length. If all terms have one sign, as in a variance, the
    total becomes far larger than a term, and every term loses its last digits in the same
    direction.
    """
    return math.sqrt(length) + (length / _TERMS_PER_LOST_ROUNDING if same_sign else 0)


def _softmax_roundings(length: int) -> float:
    """The error of a softmax's sum, where one large term can make all the others round away."""
    return length / _MARGIN


def reduced_length(graph: Graph, node: Node) -> int:
    """How many values go into each mean, variance or total that the node takes."""
    x = graph.types[node.inputs[0]]
    if node.op in (*REDUCTIONS, "GlobalAveragePool"):
        return x.size // graph.types[node.output].size
    match node.op:
        case "BatchNormalization" if node.attributes["training"]:
            return x.size // x.shape[1]
        case "GroupNormalization":
            return int(x.size // (x.shape[0] * node.attributes["groups"]))
        case "LayerNormalization":
            return x.shape[-1]
        case "Softmax" | "LogSoftmax" | "CumSum":
            return int(x.shape[node.attributes["axis"]])
        case "SoftmaxCrossEntropyLoss":
            return max(x.shape)
    return 1


def least_bound(graph: Graph, node: Node, tensor: str) -> float:
    """The tightest bound on an output of the node, or on the gradient of one of its inputs."""
    terms = graph.types[node.output].size
    if tensor not in node.inputs[2:]:  # a bias takes no part in the products
        terms = max(terms, multiply_adds(node, graph))
    products = roundings(terms // graph.types[tensor].size)
    length = reduced_length(graph, node)
    is_softmax = "Softmax" in node.op
    totals = _softmax_roundings(length) if is_softmax else roundings(length, same_sign=True)
    return max(LEAST_BOUND, _MARGIN * ROUNDOFF * max(products, totals))


def least_program_bounds(graph: Graph) -> dict[str, float]:
    """By kind of result, the tightest bound on a whole program: that of its longest sum."""
    trained = set(graph.parameters)
    forward, backward = LEAST_BOUND, _LEAST_FOR_GRADIENTS
    for node in graph.nodes:
        forward = max(forward, least_bound(graph, node, node.output))
        for name in trained.intersection(node.inputs):
            backward = max(backward, least_bound(graph, node, name))
    return {OUTPUT: forward, STATISTIC: forward, GRADIENT: max(forward, backward)}


def growth_of_rounding(small: Graph, large: Graph) -> float:
    """How many times more batch norm's sums round in the `large` graph than in the `small` one."""

    def worst(graph: Graph) -> float:
        lengths = (reduced_length(graph, node) for node in graph.nodes_of("BatchNormalization"))
        return roundings(max(lengths, default=1), same_sign=True)

    growth = worst(large) / worst(small)
    return growth * _FOR_COPIES if growth > 1 else 1


def with_sum_errors(graph: Graph) -> Graph | None:
    """Add the rounding error of long sums to the backward pass. None if the graph has none.

    Such an error is the same for every term, so it adds up where the terms themselves cancel: in
    the weight gradient before a batch norm, and in a softmax that is saturated. The forward pass
    is unchanged.
    """

    def rule_for(node: Node) -> Callable[..., Tensor] | None:
        if node.op == "Softmax" and reduced_length(graph, node) > _LONG_SOFTMAX:
            return _inexact_softmax
        return _inexact_norm if node.op == "BatchNormalization" else None

    if graph.training and any(map(rule_for, graph.nodes)):
        return with_nodes_replaced(graph, rule_for)
    return None


def _inexact_softmax(x: Tensor, *, axis: int) -> Tensor:
    y = x.apply("Softmax", axis=axis)
    unmasked = x.apply("Clip", low=-1e4, high=1e4)
    error = ROUNDOFF * _softmax_roundings(x.shape[axis])
    return y + _detached(y) * (unmasked - _detached(unmasked)) * error


def _inexact_norm(x: Tensor, scale: Tensor, shift: Tensor, *stats: Tensor, **attrs: Any) -> Tensor:
    y = x.apply("BatchNormalization", scale, shift, *stats, **attrs)
    mean, _, variance = moments(x, (0, 2, 3))
    factor = by_channel(scale, x) / _detached((variance + attrs["epsilon"]).apply("Sqrt"))
    without_sums = (x - _detached(mean)) * factor + by_channel(shift, x)
    error = ROUNDOFF * roundings(x.size // x.shape[1], same_sign=True)
    return y + (without_sums - y) * error


def _detached(x: Tensor) -> Tensor:
    """Detach `x` from the gradient, by passing it through Floor, which has no gradient."""
    return (x * 2.0**60).apply("Floor") * 2.0**-60
