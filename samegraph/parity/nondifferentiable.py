"""Moves a node's inputs off the points where its gradient is a matter of convention."""

import math

import numpy as np

from samegraph.graph.model import Array, Node

_NEAR, _STEP = 1e-4, 1e-3


def off_nondifferentiable_points(node: Node, operands: list[Array]) -> list[Array]:
    x, *rest = operands
    if x.dtype.kind != "f":
        return operands
    if node.op == "MaxPool":
        return [_without_ties(x, tuple(range(2, x.ndim)))]
    if node.op in ("ReduceMax", "ReduceMin"):
        return [_without_ties(x, node.attributes["axes"])]
    if node.op in ("Max", "Min"):
        (y,) = rest
        if x.shape == np.broadcast_shapes(x.shape, y.shape):
            return [_away(x, y), y]
        return [x, _away(y, x) if y.shape == np.broadcast_shapes(x.shape, y.shape) else y]
    for kink in nondifferentiable_points(node):
        x = _away(x, np.asarray(kink, x.dtype))
    return [x, *rest]


def nondifferentiable_points(node: Node) -> list[float]:
    """The inputs at which its gradient jumps. All frameworks give a ReLU none at zero."""
    settings = node.attributes
    if node.op == "Clip":
        return [bound for bound in (settings["low"], settings["high"]) if abs(bound) < 1e30]
    if node.op == "HardSigmoid" and settings["alpha"]:
        return [(end - settings["beta"]) / settings["alpha"] for end in (0, 1)]
    return {"HardSwish": [-3.0, 3.0], "Abs": [0.0], "LeakyRelu": [0.0], "Elu": [0.0]}.get(
        node.op, []
    )


def _away(x: Array, kink: Array) -> Array:
    with np.errstate(all="ignore"):
        is_near = np.isfinite(kink) & (np.abs(x - kink) <= _NEAR * np.abs(kink))
        return np.asarray(np.where(is_near, kink + _STEP * np.maximum(np.abs(kink), 1), x), x.dtype)


def _without_ties(x: Array, axes: tuple[int, ...]) -> Array:
    """The ranks among the values that compete, centred on zero. After a ReLU many values tie."""
    ends = tuple(range(-len(axes), 0))
    moved = np.moveaxis(x, axes, ends)
    rows = moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))
    ranks = rows.argsort(kind="stable").argsort() / rows.shape[1] - 0.5
    return np.ascontiguousarray(np.moveaxis(ranks.reshape(moved.shape), ends, axes), x.dtype)
