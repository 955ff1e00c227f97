"""Finds the node at which one ONNX file starts to differ from another, even if outputs agree.

`ours` is the model, and `theirs` is the other file. A tensor is *matched* if the opposite file has
a tensor with the same values. Two nodes are *paired* if they have the same operator and
corresponding inputs (see `alignment.py`).
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from samegraph.graph.model import Array
from samegraph.onnx_io.file import node_name
from samegraph.parity.against import alignment
from samegraph.parity.against.alignment import Difference, Pair, Side, changed_elements
from samegraph.parity.distance import HUGE, relative_error
from samegraph.parity.onnx_files.nodes import attributes_of
from samegraph.parity.onnx_files.tracing import REARRANGING, Trace

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
_MASKING = ("Where", "Mul", "Relu", "Clip", "Max", "Min", "If", "Gather")
"""Operators that may ignore an input on one batch, and pass it through on another."""


@dataclass(frozen=True)
class Mismatch:
    """The node at which the two files start to differ, with the cause and a description."""

    side: Side
    """The file that the node is in. This is the other file, unless only the model has the node."""
    node: onnx.NodeProto
    cause: str
    """One of "weights", "structure" and "overflow"."""
    text: str


class FileComparison:
    """Two files, traced on the same batch. Tensors within `tolerance` count as equal."""

    def __init__(self, ours: Trace, theirs: Trace, tolerance: float) -> None:
        self._ours, self._theirs = Side(ours, is_other=False), Side(theirs, is_other=True)
        self._ours.match(self._theirs, tolerance)
        self._theirs.match(self._ours, tolerance)
        self._beyond_noise = 10 * tolerance
        self._pairs = alignment.aligned(self._ours, self._theirs)

    @property
    def are_identical(self) -> bool:
        """Whether each node of the other file is paired with an identical one in the model."""
        alike = [pair for pair in self._pairs.values() if pair.difference is None]
        return len(alike) == len(self._theirs.nodes) == len(self._ours.nodes)

    def cause_of_mismatch(self, own_output: str, other_output: str) -> Mismatch | None:
        """Find the node that makes these two outputs differ. None if a graph rewrite hides it."""
        ours, theirs = self._ours, self._theirs
        if overflow := self._overflow():
            return overflow
        own, other = _unmatched_before(ours, own_output), _unmatched_before(theirs, other_output)
        # Of the nodes that lead to the mismatch, `lost` lists the operators that only the model
        # has, and `added` those that only the other file has.
        own_ops, other_ops = (Counter(node.op_type for node in nodes) for nodes in (own, other))
        lost, added = list((own_ops - other_ops).elements()), list((other_ops - own_ops).elements())
        changes = [change for node in other for change in self._changed_weights(node)]
        for node in _earliest(theirs, other):
            own_changes = list(self._changed_weights(node))
            may_be_undone = (alignment.is_rescaled_or_permuted(x, y) for _, x, y in own_changes)
            if len(changes) > len(own_changes) and any(may_be_undone):
                # Blame no node: a later layer may undo this change, and the fault lie elsewhere.
                return None
            if difference := self._fault_of(node, is_rewritten=bool(lost or added)):
                return Mismatch(theirs, node, difference.cause, difference.text)
            if added == [node.op_type] and len(lost) <= 1:
                instead = f"has {lost[0]} instead" if lost else "has no such node"
                return Mismatch(theirs, node, "structure", f"the model {instead}")
        for node in _earliest(ours, own):
            if lost == [node.op_type] and not added:
                return Mismatch(ours, node, "structure", "the other file has no such node")
        return None

    def _overflow(self) -> Mismatch | None:
        """Find the other file's first node that overflows float16 from finite inputs."""
        for node in self._theirs.nodes:
            for name in node.output:
                array = self._theirs.values.get(name)
                if array is None or self._theirs.is_matched(name):
                    continue
                read = [self._theirs.values.get(x, 0) for x in self._theirs.operands(node)]
                read += self._theirs.constants(node).values()
                is_new = array.dtype == np.float16 and all(np.isfinite(x).all() for x in read)
                # Ignore minus infinity from a Cast, since a mask with that value still works.
                if is_new and (np.isposinf if node.op_type == "Cast" else np.isinf)(array).any():
                    text = f"{name} overflows: float16 ends at 65504"
                    return Mismatch(self._theirs, node, "overflow", text)
        return None

    def _fault_of(self, node: onnx.NodeProto, is_rewritten: bool) -> Difference | None:
        """Find what is wrong with a node whose inputs are matched but whose output is not.

        `is_rewritten` says that the two files use different operators on the way to the mismatch.
        """
        ours, theirs = self._ours, self._theirs
        # Do not blame the structure of a reshape or of arithmetic in a rewritten graph. A rewrite
        # adds such intermediate nodes, whose results the model lacks.
        is_step = is_rewritten and node.op_type in (*REARRANGING, *_ARITHMETIC)
        pair = self._pairs.get(node_name(node))
        if pair and pair.difference and not is_rewritten:
            return pair.difference
        if pair and not is_rewritten and (name := self._transposed_weight(pair)):
            return Difference("weights", f"its {name} is the model's, transposed")
        if changed := next(self._changed_weights(node), None):
            return Difference("weights", alignment.changes_text(*changed))
        if pair and pair.difference and pair.difference.cause == "structure" and not is_step:
            return pair.difference
        same_name = ours.producers.get(node.output[0])
        if pair or is_rewritten or same_name is None or same_name.op_type != node.op_type:
            return None
        read, own = (", ".join(x) for x in (theirs.operands(node), ours.operands(same_name)))
        return Difference("structure", f"it reads {read}, and the model's reads {own}")

    def _transposed_weight(self, pair: Pair) -> str | None:
        own, other = self._ours.constants(pair.ours), self._theirs.constants(pair.theirs)
        for old, (name, new) in zip(own.values(), other.items(), strict=False):
            if old.shape == new.shape and changed_elements(new, old).any():
                return name
        return None

    def hidden_difference(self) -> Mismatch | None:
        """Find a difference that leaves the outputs unchanged on this batch, but not on all."""
        ours, theirs = self._ours, self._theirs
        # Look for overflow even though the outputs agree: the engine may have used float32.
        if overflow := self._overflow():
            return overflow
        for each in self._pairs.values():
            if each.agrees and (mismatch := self._hidden_at(each)):
                return mismatch
        for node in theirs.nodes:
            # Report a changed weight only if most of its nonzero values are unchanged, and no other
            # change compensates for it. The outputs agree, so an unmatched tensor next to the node
            # means compensation, unless a masking operator discards the difference.
            inputs_differ = not all(map(theirs.is_matched, theirs.operands(node)))
            output_differs = not theirs.is_matched(node.output[0])
            is_compensated = inputs_differ or (output_differs and not _is_masked(theirs, node))
            for name, new, old in self._changed_weights(node):
                kept = np.count_nonzero(~changed_elements(new, old) & (old.reshape(-1) != 0))
                if 2 * kept > np.count_nonzero(old) and not is_compensated:
                    text = alignment.changes_text(name, new, old)
                    return Mismatch(theirs, node, "weights", text)
        return _unmatched_clamp(theirs, ours) or _unmatched_clamp(ours, theirs)

    def _hidden_at(self, pair: Pair) -> Mismatch | None:
        """Find a hidden difference at two paired nodes whose outputs agree.

        It is either in the nodes themselves, or before an input that they mask out on this batch.
        """
        theirs = self._theirs
        differing = [name for name in theirs.operands(pair.theirs) if not theirs.is_matched(name)]
        if pair.difference and pair.difference.can_hide and not differing:
            return Mismatch(theirs, pair.theirs, pair.difference.cause, pair.difference.text)
        if pair.difference or len(differing) != 1 or pair.theirs.op_type not in _MASKING:
            return None
        own = self._ours.operands(pair.ours)[theirs.operands(pair.theirs).index(differing[0])]
        error = relative_error(theirs.values[differing[0]], self._ours.values[own])
        return self.cause_of_mismatch(own, differing[0]) if error > self._beyond_noise else None

    def _changed_weights(self, node: onnx.NodeProto) -> Iterator[tuple[str, Array, Array]]:
        """Find the node's weights that the model lacks.

        Yields each weight's name, its array, and the closest weight that only the model has.
        """
        for name, new in self._theirs.weights(node).items():
            if not _has_weight(self._ours, new):
                lost = [
                    form
                    for old in self._ours.weights_of_size(new.size)
                    if not _has_weight(self._theirs, old)
                    for form in (old, old.T)
                    if form.shape == new.shape
                ]
                if lost:
                    yield name, new, min(lost, key=lambda old: _dissimilarity(new, old))


def _is_masked(side: Side, node: onnx.NodeProto) -> bool:
    """Whether a masking operator reads the node's output, yet has the same result in both files."""
    consumers = side.consumers[node.output[0]]
    return any(x.op_type in _MASKING and side.is_matched(x.output[0]) for x in consumers)


def _has_weight(side: Side, weight: Array) -> bool:
    return any(alignment.is_same_weight(weight, x) for x in side.weights_of_size(weight.size))


def _dissimilarity(new: Array, old: Array) -> tuple[int, float]:
    with np.errstate(all="ignore"):
        return int(changed_elements(new, old).sum()), float(np.abs(np.abs(new) - np.abs(old)).sum())


def _unmatched_before(side: Side, tensor: str) -> list[onnx.NodeProto]:
    """The nodes that compute this tensor from the nearest matched tensors before it."""
    leading, nodes = {tensor}, []
    for node in reversed(side.nodes):
        made = leading.intersection(node.output)
        if any(name == tensor or not side.is_matched(name) for name in made):
            leading.update(side.operands(node))
            nodes.append(node)
    return nodes[::-1]


def _earliest(side: Side, nodes: list[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes whose inputs the other file has too, or has in another arrangement."""
    rearranged: set[str] = set()
    for node in nodes:
        if all(side.is_matched(name) or name in rearranged for name in side.operands(node)):
            yield node
            if node.op_type in REARRANGING:
                rearranged.update(node.output)


def _limits(side: Side, node: onnx.NodeProto) -> set[float]:
    """The nonzero values at which a node clamps its input."""
    attributes = attributes_of(node, side.trace.model)
    # A fused node, such as ONNX Runtime's FusedConv, holds a Clip's limits in its attributes.
    found = list(attributes["activation_params"]) if attributes.get("activation") == b"Clip" else []
    if node.op_type in ("Clip", "Max", "Min"):
        found += [x for name, x in attributes.items() if name in ("min", "max")]
        found += [x.item() for x in side.constants(node).values() if x.size == 1]
    return {float(np.float32(limit)) for limit in found if 0 < abs(limit) < HUGE}


def _unmatched_clamp(side: Side, other: Side) -> Mismatch | None:
    """A clamp that never acts on this batch, and that the other file lacks."""
    known = {limit for node in other.nodes for limit in _limits(other, node)}
    for node in side.nodes:
        lone = _limits(side, node) - known
        if lone and all(map(side.is_matched, [*side.operands(node), node.output[0]])):
            output = side.values[node.output[0]]
            for limit in sorted(lone):
                if not (output == limit).any():
                    return Mismatch(side, node, "structure", f"only this file clamps at {limit:g}")
    return None
