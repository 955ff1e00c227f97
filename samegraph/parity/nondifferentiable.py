"""Moves a node's inputs off the points where its gradient is a matter of convention."""

import math

import numpy as np

from samegraph.graph.model import Array, Node

# A value within _NEAR (relative) of a non-differentiable point is moved to _STEP beyond the point.
_NEAR, _STEP = 1e-4, 1e-3
_POINTS_BY_OP = {"HardSwish": [-3.0, 3.0], "Abs": [0.0], "LeakyRelu": [0.0], "Elu": [0.0]}


def off_nondifferentiable_points(node: Node, operands: list[Array]) -> list[Array]:
    """The node's operands, changed so that none is tied or at a non-differentiable point."""
    x, *rest = operands
    if x.dtype.kind != "f":
        return operands
    if node.op == "MaxPool":
        return [_without_ties(x, tuple(range(2, x.ndim)))]
    if node.op in ("ReduceMax", "ReduceMin"):
        return [_without_ties(x, node.attributes["axes"])]
    if node.op in ("Max", "Min"):
        (y,) = rest
        # Move an operand that has the result's shape, since moving a broadcast one would grow it.
        if x.shape == np.broadcast_shapes(x.shape, y.shape):
            return [_away_from(x, y), y]
        return [x, _away_from(y, x) if y.shape == np.broadcast_shapes(x.shape, y.shape) else y]
    for point in nondifferentiable_points(node):
        x = _away_from(x, np.asarray(point, x.dtype))
    return [x, *rest]


def nondifferentiable_points(node: Node) -> list[float]:
    """The input values at which the node's gradient jumps.

    ReLU is not listed, since all frameworks give it a gradient of zero at zero.
    """
    attributes = node.attributes
    # A limit of 1e30 or more stands for no limit.
    if node.op == "Clip":
        return [bound for bound in (attributes["low"], attributes["high"]) if abs(bound) < 1e30]
    if node.op == "HardSigmoid" and attributes["alpha"]:
        return [(end - attributes["beta"]) / attributes["alpha"] for end in (0, 1)]
    return _POINTS_BY_OP.get(node.op, [])


def _away_from(x: Array, point: Array) -> Array:
    with np.errstate(all="ignore"):
        near = np.isfinite(point) & (np.abs(x - point) <= _NEAR * np.abs(point))
        return np.asarray(np.where(near, point + _STEP * np.maximum(np.abs(point), 1), x), x.dtype)


def _without_ties(x: Array, axes: tuple[int, ...]) -> Array:
    """Break ties by replacing the values along `axes` with their ranks, centred on zero.

    Ties are common, since a ReLU makes many values zero.
    """
    ends = tuple(range(-len(axes), 0))
    moved = np.moveaxis(x, axes, ends)
    rows = moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))
    ranks = rows.argsort(kind="stable").argsort() / rows.shape[1] - 0.5
    return np.ascontiguousarray(np.moveaxis(ranks.reshape(moved.shape), ends, axes), x.dtype)
