"""Shifts biases so that a training program's gradients can be compared within tight bounds.

A ReLU whose input is within a rounding of zero may be on in one framework and off in another. Each
such flip changes the gradients of all earlier layers. So each channel's bias is shifted a little,
until no input is near a threshold: a value, such as zero for ReLU, where the gradient jumps. The
timed program can be checked with these biases, since it takes its weights as data.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samegraph.graph.edges import consumers_of, producers_of, use_counts
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.parity.distance import HUGE, rms
from samegraph.parity.nondifferentiable import nondifferentiable_points

Evaluate = Callable[[Graph, Node, list[Array]], Sequence[Array]]
"""Gives one node's outputs for its operands."""

# These operators pass values on unchanged, so a threshold after them applies to their input too.
_SELECTING = ("Concat", "MaxPool", "Reshape", "Transpose", "Slice")
# Operators whose third input is a bias: along axis 1 for these, and the last axis for the next.
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNormalization", "GroupNormalization")
_CHANNELS_LAST = ("Gemm", "LayerNormalization")
_LONGEST_PATH = 8  # nodes, from a bias to its threshold
# The next two are in standard deviations of the channel: how far the search may shift a bias, and
# the mean that a batch norm's output is raised to before that search.
_REACH = 0.2
_MEAN_AFTER_BATCH_NORM = 1.25


@dataclass(frozen=True)
class _Bias:
    """A parameter that is added to one tensor, with one value for each index along `axis`."""

    name: str
    axis: int
    of_batch_norm: bool


def conditioned_weights(graph: Graph, batches: Sequence[Arrays], evaluate: Evaluate) -> Arrays:
    """Return the graph's weights, with biases shifted to keep all these batches off thresholds.

    The graph is evaluated node by node, since each shift changes the values of all later nodes.
    """
    thresholds = _thresholds(graph)
    search = _BiasSearch(graph)
    biases = {name: bias for name in thresholds if (bias := search.bias_of(name))}
    weights = dict(graph.weights)
    unread = use_counts(graph)
    values = [dict(batch) for batch in batches]
    for node in graph.nodes:
        if not biases:
            break
        for known in values:
            operands = [weights[x] if x in weights else known[x] for x in node.inputs]
            known |= zip(node.outputs, evaluate(graph, node, operands), strict=True)
        if bias := biases.pop(node.output, None):
            tensors = [known[node.output] for known in values]
            shift = _best_shift(tensors, bias, thresholds[node.output])
            old = weights[bias.name]
            new = (old + shift.reshape(old.shape)).astype(np.float32)
            weights[bias.name] = np.asarray(new, old.dtype)
            along = [-1 if axis == bias.axis else 1 for axis in range(tensors[0].ndim)]
            for known, tensor in zip(values, tensors, strict=True):
                known[node.output] = tensor + (new - old).reshape(along)
        _release(values, node, unread)
    return weights


def _release(values: list[Arrays], node: Node, unread: Counter[str]) -> None:
    """Free the tensors that no later node reads."""
    unread.subtract(node.inputs)
    for known in values:
        for name in node.inputs:
            if not unread[name]:
                known.pop(name, None)


def _thresholds(graph: Graph) -> dict[str, list[float]]:
    """Map each tensor to the values at which the gradient of an operator that it reaches jumps."""
    found: dict[str, set[float]] = {}
    consumers = consumers_of(graph)
    for node in reversed(graph.nodes):
        own = set()
        for consumer in consumers[node.output]:
            own.update(_jumps(graph, consumer))
            if consumer.op in _SELECTING:
                own.update(found.get(consumer.output, ()))
        if own:
            found[node.output] = own
    return {name: sorted(points) for name, points in found.items()}


def _jumps(graph: Graph, node: Node) -> list[float]:
    """The input values at which the node's result or gradient jumps."""
    # A comparison with a scalar constant jumps there, unless the constant stands for infinity.
    if node.op in ("Less", "LessOrEqual", "Max", "Min"):
        constants = [graph.weights[name] for name in node.inputs if name in graph.weights]
        return [float(x.item()) for x in constants if x.size == 1 and abs(x.item()) < HUGE]
    return [0.0] if node.op == "Relu" else nondifferentiable_points(node)


class _BiasSearch:
    """Finds the biases that can be shifted: parameters that only one node reads."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers, self._uses = producers_of(graph), use_counts(graph)
        self._free = {name for name in graph.parameters if self._uses[name] == 1}

    def bias_of(self, tensor: str, steps: int = _LONGEST_PATH) -> _Bias | None:
        """Find a bias that shifts this tensor and nothing before it, at most `steps` nodes back."""
        node, shape = self._producers[tensor], self._graph.types[tensor].shape
        if node.op in _CHANNELS_FIRST + _CHANNELS_LAST and len(node.inputs) > 2:
            axis = 1 if node.op in _CHANNELS_FIRST else len(shape) - 1
            return self._along(node.inputs[2], shape, axis, node.op == "BatchNormalization")
        if node.op not in ("Add", "Reshape") or not steps:
            return None
        for name in node.inputs:
            own = self._graph.types[name].shape
            if node.op == "Add" and name in self._free:
                # Take the parameter's longest axis, and find its index after broadcasting.
                axis = len(shape) - len(own) + int(np.argmax(own)) if own else 0
                if bias := self._along(name, shape, axis, False):
                    return bias
            elif name in self._producers and self._uses[name] == 1:
                bias = self.bias_of(name, steps - 1)
                if bias and (moved := _same_axis(own, bias.axis, shape, node.op)) is not None:
                    return replace(bias, axis=moved)
        return None

    def _along(self, name: str, shape: tuple[int, ...], axis: int, of_norm: bool) -> _Bias | None:
        """The named weight as a bias, if it can be shifted and has one value for each index."""
        fits = name in self._free and shape and self._graph.types[name].size == shape[axis]
        return _Bias(name, axis, of_norm) if fits else None


def _same_axis(before: tuple[int, ...], axis: int, after: tuple[int, ...], op: str) -> int | None:
    """Return an axis's index after an Add or a Reshape, or None if it was split or merged."""
    if op == "Add":
        return axis if before == after else None
    inner = np.prod(before[axis + 1 :])
    for index, size in enumerate(after):
        if size == before[axis] and np.prod(after[index + 1 :]) == inner:
            return index
    return None


def _best_shift(tensors: list[Array], bias: _Bias, thresholds: list[float]) -> Array:
    """For each channel, the shift that puts the thresholds in the widest gap between its values."""
    channels = tensors[0].shape[bias.axis]
    rows = np.hstack([np.moveaxis(x, bias.axis, 0).reshape(channels, -1) for x in tensors])
    if not np.isfinite(rows).all():
        return np.zeros(channels)
    # Give each channel a minimum spread, so that a constant channel can be shifted too.
    spread = np.maximum(rows.std(1, keepdims=True), rms(rows) / 100)
    middle = np.zeros_like(spread)
    # After batch norm, raise the mean until the ReLU turns off only a tenth of the values. With
    # half of them off, each layer amplifies any error by a fifth. With a tenth off it hardly does,
    # so errors do not grow with depth.
    if bias.of_batch_norm and thresholds[0] == 0:
        middle = np.maximum(_MEAN_AFTER_BATCH_NORM * spread - rows.mean(1, keepdims=True), 0)
    low, high = middle - _REACH * spread, middle + _REACH * spread
    # List the shifts that would put some value exactly on a threshold. Then take the middle of the
    # widest gap between those shifts, within the allowed range.
    at_a_threshold = np.hstack([low, high, *(point - rows for point in thresholds)])
    ordered = np.sort(at_a_threshold.clip(low, high), axis=1)
    widest = np.diff(ordered, axis=1).argmax(1)
    index = np.arange(channels)
    return np.asarray((ordered[index, widest] + ordered[index, widest + 1]) / 2)
