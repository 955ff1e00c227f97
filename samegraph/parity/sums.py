"""Estimates the rounding error of long float32 sums, to set minimum bounds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.norms import by_channel, moments
from samegraph.graph.flops import multiply_adds
from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.graph.shapes import REDUCTIONS
from samegraph.parity.distance import MIN_BOUND, ROUNDOFF, relative_error
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC

# A minimum bound is this many times the estimated error.
_MARGIN = 4
# A whole program's gradients get a higher minimum bound. The terms of a weight's gradient cancel,
# which magnifies the rounding error of every sum that contributes to it.
_MIN_FOR_GRADIENTS = 8 * MIN_BOUND
# An extra factor for a batch of repeated samples: copies round alike, so their errors add up.
_FOR_COPIES = 2
# `with_sum_errors` simulates a softmax's error only if its axis is longer than this.
_LONG_SOFTMAX = 500
# A sum of terms with the same sign gains an error of one `ROUNDOFF` for every this many terms.
_TERMS_PER_LOST_ROUNDING = 200


def roundings(length: int, same_sign: bool = False) -> float:
    """Estimate the error of adding `length` terms one by one, in units of `ROUNDOFF`.

    Random errors grow with the square root of the length. If the terms have the `same_sign`, as in
    a variance, the total becomes much larger than each term. Every term then loses its last digits
    in the same direction, which adds an error proportional to the length.
    """
    return math.sqrt(length) + (length / _TERMS_PER_LOST_ROUNDING if same_sign else 0)


def _softmax_roundings(length: int) -> float:
    """Estimate the error of a softmax's sum, where one large term can absorb all the others."""
    # `least_bound` multiplies by `_MARGIN`, so the bound allows one `ROUNDOFF` for each term.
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
            # It sums over the classes and then over the batch, so take the longer of the two.
            return max(x.shape)
    return 1


def takes_batch_statistics(node: Node) -> bool:
    """Whether the node is a batch norm in training."""
    return node.op == "BatchNormalization" and bool(node.attributes["training"])


def variance_bound(x: Array) -> float:
    """The tightest bound on a batch norm of `x`, from adding its variances' terms one by one.

    Equal terms, as after a ReLU, all round in the same direction. Their sum then has a far larger
    error than `roundings` estimates from its length.
    """
    by_feature = np.moveaxis(x, 1, 0).reshape(x.shape[1], -1)
    with np.errstate(all="ignore"):
        terms = np.square(by_feature - by_feature.mean(1, keepdims=True), dtype=np.float32)
        error = relative_error(terms.cumsum(1)[:, -1], terms.sum(1, np.float64))
    return _MARGIN * error if math.isfinite(error) else 0


def least_bound(graph: Graph, node: Node, tensor: str) -> float:
    """The tightest bound on an output of the node, or on the gradient of one of its inputs."""
    terms = graph.types[node.output].size
    if tensor not in node.inputs[2:]:  # a bias takes no part in the products
        terms = max(terms, multiply_adds(node, graph))
    # Each element of the tensor is a sum of `terms / size` products.
    products = roundings(terms // max(graph.types[tensor].size, 1))
    length = reduced_length(graph, node)
    is_softmax = "Softmax" in node.op
    totals = _softmax_roundings(length) if is_softmax else roundings(length, same_sign=True)
    return max(MIN_BOUND, _MARGIN * ROUNDOFF * max(products, totals))


def min_program_bounds(graph: Graph) -> dict[str, float]:
    """For each kind of result, a whole program's minimum bound, which its longest sum sets."""
    trained = set(graph.parameters)
    forward, backward = MIN_BOUND, _MIN_FOR_GRADIENTS
    for node in graph.nodes:
        forward = max(forward, least_bound(graph, node, node.output))
        for name in trained.intersection(node.inputs):
            backward = max(backward, least_bound(graph, node, name))
    return {OUTPUT: forward, STATISTIC: forward, GRADIENT: max(forward, backward)}


def growth_of_rounding(small: Graph, large: Graph) -> float:
    """How many times larger batch norm's rounding error is in `large` than in `small`.

    They are the same graph at two batch sizes. The large batch repeats the small one's samples.
    """

    def worst(graph: Graph) -> float:
        lengths = (reduced_length(graph, node) for node in graph.nodes_of("BatchNormalization"))
        return roundings(max(lengths, default=1), same_sign=True)

    growth = worst(large) / worst(small)
    return growth * _FOR_COPIES if growth > 1 else 1


def with_sum_errors(graph: Graph) -> Graph | None:
    """Return a graph whose backward pass simulates the rounding error of long sums.

    A sum's error enters every element of the gradient alike, so it accumulates where the elements
    themselves cancel: in the weight gradient before a batch norm, and in a saturated softmax. The
    forward pass is unchanged. Returns None unless the graph trains and has such a sum.
    """

    def rule_for(node: Node) -> Callable[..., Tensor] | None:
        if node.op == "Softmax" and reduced_length(graph, node) > _LONG_SOFTMAX:
            return _inexact_softmax
        return _inexact_norm if node.op == "BatchNormalization" else None

    if graph.training and any(map(rule_for, graph.nodes)):
        return with_nodes_replaced(graph, rule_for)
    return None


def _inexact_softmax(x: Tensor, *, axis: int) -> Tensor:
    """A softmax whose backward pass has an error in its sum over the axis."""
    y = x.apply("Softmax", axis=axis)
    unmasked = x.apply("Clip", low=-1e4, high=1e4)
    error = ROUNDOFF * _softmax_roundings(x.shape[axis])
    # `unmasked - _detached(unmasked)` is zero but has a gradient, so only backward changes.
    return y + _detached(y) * (unmasked - _detached(unmasked)) * error


def _inexact_norm(x: Tensor, scale: Tensor, shift: Tensor, *stats: Tensor, **attrs: Any) -> Tensor:
    """A batch norm whose backward pass has an error in its sums over the batch."""
    y = x.apply("BatchNormalization", scale, shift, *stats, **attrs)
    mean, _, variance = moments(x, (0, 2, 3))
    factor = by_channel(scale, x) / _detached((variance + attrs["epsilon"]).apply("Sqrt"))
    # This equals `y`, but its gradient lacks the sums that come from the mean and the variance.
    # Blending in a little of it makes those sums slightly wrong.
    without_sums = (x - _detached(mean)) * factor + by_channel(shift, x)
    error = ROUNDOFF * roundings(x.size // x.shape[1], same_sign=True)
    return y + (without_sums - y) * error


def _detached(x: Tensor) -> Tensor:
    """Return the same values without a gradient, by way of Floor, whose gradient is zero."""
    return (x * 2.0**60).apply("Floor") * 2.0**-60
