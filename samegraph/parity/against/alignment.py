"""Pairs the nodes of two ONNX files, and finds how the nodes of each pair differ.

`ours` is the model, and `theirs` is the other file, which `--against` compares with it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from samegraph.graph.model import Array, Arrays
from samegraph.graph.passes.folding import folded_weights
from samegraph.onnx_io.file import inputs_of, node_name, subgraphs_of
from samegraph.parity.distance import HUGE, rms
from samegraph.parity.onnx_files.nodes import Constants, attributes_of
from samegraph.parity.onnx_files.tracing import TensorIndex, Trace

# The relative change to ignore in a weight, which folding or storing it again can cause.
_ROUNDING = 3e-5
# A constant needs this many elements to be recognised by its values.
_MIN_WEIGHT = 8
_ACTIVATIONS = (
    *("Abs", "Cos", "Elu", "Exp", "LeakyRelu", "Log", "Neg", "Relu", "Sigmoid", "Sin", "Softmax"),
    *("Softplus", "Tanh"),
)
# Attributes of batch norm and dropout that do not affect inference.
_WITHOUT_EFFECT = ("momentum", "ratio", "seed")
# Operators whose integer constants are values to compare with, not shapes or axes.
_READ_INTEGERS_AS_DATA = ("Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Difference:
    """One way in which two paired nodes differ."""

    cause: str
    """Either "weights" (stored values differ) or "structure" (any other difference)."""
    text: str
    """The difference in words, for the report."""
    can_hide: bool = True
    """Whether the difference can leave the outputs unchanged on some batches but not on others.

    False for shapes, axes and the like: if they mattered, every batch would show it.
    """


class Side:
    """One of the two files, with the values of its tensors on one batch."""

    def __init__(self, trace: Trace, is_other: bool) -> None:
        """`is_other` is true for the file given to `--against`, and false for the model."""
        self.is_other = is_other
        self.trace, self.nodes, self.values = trace, trace.nodes, trace.values
        self._varying = {name for node in self.nodes for name in node.output} | set(trace.inputs)
        self._constants = Constants(trace.model, trace.path, self._varying)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers = defaultdict(list)
        for node in self.nodes:
            for name in self.operands(node):
                self.consumers[name].append(node)
        self.matches: dict[str, dict[str, float]] = {}
        """For each tensor, the other file's tensors that have its values, and their errors."""

    def match(self, other: "Side", tolerance: float) -> None:
        """Fill `matches` with the tensors of the other file that are within `tolerance`."""
        index = TensorIndex(other.values)
        for name, array in self.values.items():
            self.matches[name] = {x: error for error, x in index.near(array) if error <= tolerance}

    def operands(self, node: onnx.NodeProto) -> list[str]:
        """The node's inputs that depend on the model's inputs, and so are not constants."""
        return [name for name in inputs_of(node) if name in self._varying]

    def constants(self, node: onnx.NodeProto) -> Arrays:
        """The stored tensors that the node reads."""
        return self._constants.of(node)

    def weights(self, node: onnx.NodeProto) -> Arrays:
        """The node's constants that are large enough to be recognised by their values."""
        constants = self.constants(node).items()
        return {name: x for name, x in constants if x.size >= _MIN_WEIGHT and x.dtype != np.int64}

    def weights_of_size(self, size: int) -> list[Array]:
        """The file's weights of that size, with those that folding batch norm would give."""
        return self._by_size[size]

    @cached_property
    def _by_size(self) -> dict[int, list[Array]]:
        weights: Arrays = {}
        for node in self.nodes:
            weights |= self.weights(node) | self._folded(node)
        by_size = defaultdict(list)
        for array in weights.values():
            by_size[array.size].append(array)
        return by_size

    def _folded(self, norm: onnx.NodeProto) -> Arrays:
        """The weights of the convolution before a batch norm, with the norm folded into them."""
        conv = self.producers.get(norm.input[0])
        if norm.op_type != "BatchNormalization" or conv is None or conv.op_type != "Conv":
            return {}
        stored = self.constants(conv) | self.constants(norm)
        if not stored.keys() >= {*conv.input[1:], *norm.input[1:]}:
            return {}
        epsilon = attributes_of(norm, self.trace.model)["epsilon"]
        filters, bias = folded_weights(conv.input[1:], norm.input[1:], stored, epsilon)
        return {f"{norm.output[0]} filters": filters, f"{norm.output[0]} bias": bias}

    def is_matched(self, name: str) -> bool:
        """Whether the other file has a tensor with this one's values."""
        return bool(self.matches.get(name))


@dataclass(frozen=True)
class Pair:
    """Two nodes, one from each file, with the same operator and corresponding inputs."""

    ours: onnx.NodeProto
    theirs: onnx.NodeProto
    difference: Difference | None
    agrees: bool
    """Whether their outputs are the same on the traced batch."""


def aligned(ours: Side, theirs: Side) -> dict[str, Pair]:
    """Pair the other file's nodes with the model's, keyed by the node's name in the other file.

    Two nodes' inputs correspond if they have equal values, or if their producers are paired.
    """
    matches = defaultdict(set, {name: set(found) for name, found in theirs.matches.items()})
    pairs = {}
    for node in theirs.nodes:
        operands = theirs.operands(node)
        equal_outputs = theirs.matches.get(node.output[0], ())
        same_output = [ours.producers[x] for x in equal_outputs if x in ours.producers]
        same_input = [own for x in sorted(matches[operands[0]]) for own in ours.consumers[x]]
        candidates = []
        # A candidate must have the same operator and matching inputs. If its output is equal, one
        # of several inputs may differ, since the node may mask that input out.
        for found, most_unmatched in ((same_input, 0), (same_output, min(len(operands) - 1, 1))):
            for own in found:
                own_operands = ours.operands(own)
                if own.op_type != node.op_type or len(own_operands) != len(operands):
                    continue
                both = zip(own_operands, operands, strict=True)
                if sum(x not in matches[y] for x, y in both) <= most_unmatched:
                    candidates.append(_pair(ours, own, theirs, node))
        if candidates:
            best = pairs[node_name(node)] = min(candidates, key=_dissimilarity)
            for own, other in zip(best.ours.output, node.output, strict=False):
                matches[other].add(own)
    return pairs


def _dissimilarity(pair: Pair) -> tuple[bool, ...]:
    """A sort key that prefers equal outputs, then no difference, then the same name."""
    return not pair.agrees, pair.difference is not None, pair.ours.name != pair.theirs.name


def _pair(ours: Side, own: onnx.NodeProto, theirs: Side, other: onnx.NodeProto) -> Pair:
    # The outputs agree only if this match is about as close as the best match. A convolution with
    # batch norm folded in may be near the plain convolution, but is nearer to the norm's output.
    matches = theirs.matches.get(other.output[0], {})
    agrees = matches.get(own.output[0], math.inf) <= 2 * min(matches.values(), default=0) + 1e-7
    found = _differences(ours, own, theirs, other)
    return Pair(own, other, max(found, key=lambda x: x.can_hide, default=None), agrees)


def _differences(
    ours: Side, own: onnx.NodeProto, theirs: Side, other: onnx.NodeProto
) -> list[Difference]:
    """List how the attributes, subgraphs and constants of `other` differ from those of `own`."""
    found: list[Difference] = []
    inside, inside_theirs = _nodes_inside(own), _nodes_inside(other)
    ops, their_ops = ([node.op_type for node in nodes] for nodes in (inside, inside_theirs))
    if ops != their_ops:
        text = f"its bodies have {', '.join(their_ops)}, and the model's {', '.join(ops)}"
        changed = (Counter(ops) - Counter(their_ops)) + (Counter(their_ops) - Counter(ops))
        # Report this as a hidden fault only if activations alone changed. A graph optimiser may
        # fuse and fold other nodes in a subgraph, but leaves activations as they are.
        return [Difference("structure", text, can_hide=set(changed) <= set(_ACTIVATIONS))]
    for first, second in zip([own, *inside], [other, *inside_theirs], strict=True):
        before = attributes_of(first, ours.trace.model)
        after = attributes_of(second, theirs.trace.model)
        found += _attribute_differences(before, after, is_in_body=first is not own)
    # Changed Gemm attributes prove no fault: the weights may be scaled or transposed to match.
    if own.op_type == "Gemm" and found:
        return [Difference(x.cause, x.text, can_hide=False) for x in found]
    # Skip a dropout's constants, which are its ratio and its training switch.
    if own.op_type == "Dropout":
        return found
    constants, own_constants = theirs.constants(other), ours.constants(own)
    is_same_list = len(constants) == len(own_constants)
    both = zip(own_constants.values(), constants.items(), strict=False)
    for index, (old, (name, new)) in enumerate(both):
        if old.size != new.size:
            found.append(Difference("structure", f"its {name} has another shape", can_hide=False))
        elif not is_same_weight(new, old):
            # Tell data (floats, one-byte values, a Gather's table) from other integers, such as
            # shapes and axes.
            is_table = own.op_type == "Gather" and index == 0 and own.input[0] in own_constants
            is_data = new.dtype.kind == "f" or new.dtype.itemsize == 1 or is_table
            is_data = is_data or own.op_type in _READ_INTEGERS_AS_DATA
            cause = "weights" if is_data and new.size > 1 else "structure"
            found.append(Difference(cause, changes_text(name, new, old), is_data and is_same_list))
    return found


def _attribute_differences(
    before: dict[str, Any], after: dict[str, Any], is_in_body: bool
) -> Iterator[Difference]:
    """Compare the model's attributes (`before`) with the other file's (`after`).

    `is_in_body` says that their nodes are in a subgraph, such as a branch of an If.
    """
    for name in sorted((before.keys() | after.keys()).difference(_WITHOUT_EFFECT)):
        old: Any = before.get(name)
        new: Any = after.get(name)
        are_floats = isinstance(old, float) and isinstance(new, float)
        if not (math.isclose(old, new, rel_tol=1e-6) if are_floats else old == new):
            text = f"its {name} is {_shown(new)}, and the model's {_shown(old)}"
            can_hide = are_floats or (is_in_body and None not in (old, new))
            yield Difference("structure", text, can_hide)


def _nodes_inside(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The nodes of this node's subgraphs at any depth, except Constant and Identity."""
    inner = [each for body in subgraphs_of(node) for each in body.node]
    nodes = [found for each in inner for found in (each, *_nodes_inside(each))]
    return [each for each in nodes if each.op_type not in ("Constant", "Identity")]


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).removeprefix("b")


def changed_elements(new: Array, old: Array) -> Array:
    """Where two tensors of one size differ by more than rounding, as a flat mask."""
    new, old = new.reshape(-1), old.reshape(-1)
    if old.dtype.kind != "f" or new.dtype.kind != "f":
        return np.asarray(new != old)
    new, old = (x.astype(np.float32, copy=False).clip(-HUGE, HUGE) for x in (new, old))
    # Take the typical magnitude, with the median estimated from about a thousand elements.
    usual = min(rms(old), float(np.median(np.abs(old[:: old.size // 1000 | 1])))) if old.size else 0
    return ~np.isclose(new, old, rtol=_ROUNDING, atol=_ROUNDING * usual, equal_nan=True)


def is_same_weight(new: Array, old: Array) -> bool:
    """Whether two tensors of one size hold the same values, in the same order or transposed."""
    forms = (old, old.T) if old.ndim == 2 else (old,)
    return new.size == 0 or any(
        not changed_elements(new.flat[:64], form.flat[:64]).all()  # a quick test first
        and not changed_elements(new, form).any()
        for form in forms
    )


def is_rescaled_or_permuted(new: Array, old: Array) -> bool:
    """Whether a weight is another one permuted or rescaled, which the next layer could undo."""
    if not changed_elements(np.sort(new, axis=None), np.sort(old, axis=None)).any():
        return True
    for axis in range(new.ndim):
        others = tuple(each for each in range(new.ndim) if each != axis)
        with np.errstate(all="ignore"):
            products = (new * old).sum(others, keepdims=True)
            factors = products / (old * old).sum(others, keepdims=True)
        if others and not changed_elements(new, old * np.nan_to_num(factors)).any():
            return True
    return False


def changes_text(name: str, new: Array, old: Array) -> str:
    """How many values of the tensor differ from the model's, and the first of them."""
    if new.size == 1:
        return f"its {name} is {new.item():g}, and the model's {old.item():g}"
    changed = changed_elements(new, old)
    first = int(changed.argmax())
    index = ", ".join(str(int(x)) for x in np.unravel_index(first, new.shape))
    values = f"{new.flat[first]:g}, expected {old.flat[first]:g}"
    count = f"{changed.sum():,} of the {new.size:,} values of {name}"
    return f"{count} differ from the model's, first at [{index}] ({values})"
