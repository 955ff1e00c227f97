"""Allows for operators whose error is absolute: relative to their range, not to their result.

A sigmoid has an error of about one rounding of 1.0, however small its result. In its tail, where
the result is 1e-7, a correct kernel can therefore have a relative error of 100%.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.recurrent import Result, layer
from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.graph.shapes import GATES
from samegraph.parity.distance import MIN_BOUND, ROUNDOFF

ELEMENTWISE = ("Sigmoid", "Tanh", "Erf", "Softplus", "Elu", "Gelu")
"""The elementwise operators whose error is absolute."""
# The other operators whose error is absolute. `GATES` names the recurrent layers.
_OF_LOGITS = ("LogSoftmax", "SoftmaxCrossEntropyLoss")
_OTHERS = (*_OF_LOGITS, *GATES)
# A kernel may subtract the logits' log-sum-exp from them, and so rounds at the size of the largest.
# Between these sizes, its error grows with that logit. Beyond them, the logit is a mask.
_SMALL_LOGIT, _HUGE_LOGIT = 2.0, 1e3
RANGE_ERROR = 2 * ROUNDOFF
"""The absolute error that such a kernel is assumed to make."""
RANGE_FLOOR = 4 * RANGE_ERROR / MIN_BOUND
"""The floor, or minimum divisor of a relative error, for one element of such a result.

With this divisor, `MIN_BOUND` allows an absolute error of four times `RANGE_ERROR`.
"""


def range_floor(graph: Graph, node: Node, x: Array) -> float:
    """The minimum divisor, per element, of the errors in the node's outputs and gradients.

    `x` is the value of the node's first input.
    """
    if node.op in _OF_LOGITS:
        largest = np.abs(x.max(node.attributes.get("axis", 1), initial=-np.inf))
        return RANGE_FLOOR * float(largest.clip(_SMALL_LOGIT, _HUGE_LOGIT).mean()) / _SMALL_LOGIT
    # Softmax gets a lower floor, since only the largest value along the axis can be near 1.
    if node.op == "Softmax":
        return RANGE_FLOOR / math.sqrt(graph.types[node.output].shape[node.attributes["axis"]])
    # Gelu gets a higher floor. It multiplies x by a function with an absolute error, and that
    # function is within a rounding of 0 only for x below -5.
    if node.op == "Gelu":
        return 4 * RANGE_FLOOR
    return RANGE_FLOOR if node.op in (*ELEMENTWISE, *_OTHERS) else 0


def with_range_errors(graph: Graph) -> Graph | None:
    """Add `RANGE_ERROR` after each operator whose error is absolute. None if there is none."""

    def rule_for(node: Node) -> Callable[..., Result] | None:
        return partial(_with_error, node.op) if node.op in (*ELEMENTWISE, *_OTHERS) else None

    return with_nodes_replaced(graph, rule_for) if any(map(rule_for, graph.nodes)) else None


def _with_error(op: str, x: Tensor, *rest: Tensor, **attributes: Any) -> Result:
    y = layer(op, x, *rest, **attributes)
    if isinstance(y, tuple):  # an LSTM's outputs and its cell state
        return y[0] + RANGE_ERROR, y[1] + RANGE_ERROR
    if op in _OF_LOGITS:
        largest = x.reduce("ReduceMax", [attributes.get("axis", 1)], keepdims=True).apply("Abs")
        # Floor keeps the gradients as they are.
        size = largest.apply("Clip", low=_SMALL_LOGIT, high=_HUGE_LOGIT).apply("Floor")
        return y + size.reduce("ReduceMean", range(x.rank), keepdims=False) * (
            RANGE_ERROR / _SMALL_LOGIT
        )
    if op not in ELEMENTWISE:
        return y + RANGE_ERROR
    # Make the error vary with the input, so that the gradient gets an error of a similar size.
    error = (x.apply("Clip", low=-1e4, high=1e4).apply("Sin") * 0.5 + 1) * RANGE_ERROR
    return y + (error * x if op == "Gelu" else error)
