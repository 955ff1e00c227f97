"""Compares two ONNX files, whose nodes and names need not correspond."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from samegraph.errors import Unsupported, summary
from samegraph.graph.model import Array, Arrays
from samegraph.graph.shapes import spelt
from samegraph.parity.distance import HUGE, LEAST_BOUND, norm, relative_error
from samegraph.parity.engines import ENGINES
from samegraph.parity.noise import bound_for, nudged_inputs
from samegraph.reading.file import bodies_of, in_order, node_name
from samegraph.results import Parity

_ALIKE, _CLOSE = 0.7, 0.05  # unrelated tensors of one size are about 1.4 apart
_LONGEST_REWRITE = 8  # nodes


@dataclass(frozen=True)
class _Suspect:
    node: onnx.NodeProto
    tensor: str
    error: float
    likeness: str
    """The model's tensor that is nearest to it."""


@dataclass(frozen=True)
class _Trace:
    nodes: list[onnx.NodeProto]
    """Those that depend on the inputs."""
    values: Arrays
    outputs: list[str]


def _trace(path: Path, inputs: Arrays, is_whole: bool) -> _Trace:
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    outputs, reached, nodes = [value.name for value in graph.output], set(inputs), []
    for node in in_order(graph):
        if bodies_of(node) or (
            reached.intersection(node.input) and node.op_type not in ("Shape", "Size")
        ):
            reached.update(node.output)
            nodes.append(node)
    inner = [name for node in nodes if is_whole for name in node.output if name]
    troubles = []
    for engine in ENGINES.values():
        try:
            return _Trace(nodes, engine(path, inputs, [*dict.fromkeys(outputs + inner)]), outputs)
        except Exception as error:
            troubles.append(summary(error))
    raise Unsupported(f"no engine runs {path.name}: {troubles[0]}")


def compare_files(
    paths: tuple[Path, Path], batches: tuple[Arrays, Arrays], renamed: dict[str, str], seed: int
) -> Parity:
    """`renamed` maps the model's inputs to the other's. The second batch tests the power."""
    inputs, others = (
        batches[0],
        {renamed[name]: x for name, x in batches[0].items() if name in renamed},
    )
    ours, theirs = _trace(paths[0], inputs, False), _trace(paths[1], others, False)
    by_name = set(ours.outputs) <= set(theirs.outputs)
    if len(ours.outputs) != len(theirs.outputs) and not by_name:
        both = f"gives {', '.join(theirs.outputs)}, and the model {', '.join(ours.outputs)}"
        return Parity(verdict="fail", part="against", detail=f"the other file {both}")
    paired = zip(ours.outputs if by_name else theirs.outputs, ours.outputs, strict=True)
    pairs = {other: own for other, own in paired if own in ours.values}
    if not all(np.isfinite(ours.values[name]).all() for name in pairs.values()):
        return _inconclusive("the model's own outputs are not finite on these inputs")

    def distances(batch: Arrays) -> list[float]:
        values = _trace(paths[0], batch, False).values
        return [relative_error(values[name], ours.values[name]) for name in pairs.values()]

    # In a quantised or ill-conditioned model, noise must not excuse any difference at all.
    noise = max(distances(nudged_inputs(inputs, np.random.default_rng([seed, 5]))))
    allowed = min(bound_for(noise), 100 * LEAST_BOUND)
    errors = {k: relative_error(theirs.values[k], ours.values[own]) for k, own in pairs.items()}
    if (worst := max(errors.values())) > allowed:
        whole = _trace(paths[0], inputs, True), _trace(paths[1], others, True)
        return _departure(*whole, {k: e for k, e in errors.items() if e > allowed}, allowed)
    if max(distances(batches[1])) < 10 * allowed:
        return _inconclusive("the outputs hardly depend on the input")
    return Parity(verdict="pass", margins={"program": {"error": worst, "allowed": allowed}})


def _inconclusive(detail: str) -> Parity:
    return Parity(verdict="inconclusive", part="power", detail=detail)


def _departure(ours: _Trace, theirs: _Trace, wrong: dict[str, float], allowed: float) -> Parity:
    name, error = next(iter(wrong.items()))
    detail = f"its output {name} is off by {error:.1e}, where {allowed:.1e} is allowed"
    parity = Parity(verdict="fail", part="against", detail=detail, allowed=allowed)
    if suspects := _suspects(ours, theirs, set(wrong), allowed):
        first = _culprit(suspects, ours, allowed)
        how = "is unlike any tensor of the model"
        if allowed < first.error < _ALIKE:
            how, parity.error = f"is off from {first.likeness} by {first.error:.1e}", first.error
        parity.first_bad_node, parity.direction = node_name(first.node), "forward"
        parity.node = _described(first.node, theirs.values)
        place = f"at node {parity.first_bad_node}: {first.tensor} {how}"
        parity.detail = f"the other file departs {place}; {detail}"
    return parity


def _suspects(ours: _Trace, theirs: _Trace, wrong: set[str], allowed: float) -> list[_Suspect]:
    """The nodes between the wrong outputs and the last tensors that the model has too."""
    nearest, suspects, leading = _Likenesses(ours.values), [], set(wrong)
    for node in reversed(theirs.nodes):
        for name in sorted(leading.intersection(node.output, theirs.values)):
            error, likeness = nearest.of(theirs.values[name])
            if error > allowed or name in wrong:
                leading.update(node.input)
                suspects.append(_Suspect(node, name, error, likeness))
    return suspects[::-1]


def _culprit(suspects: list[_Suspect], ours: _Trace, allowed: float) -> _Suspect:
    """A rewrite makes tensors that the model lacks, so a near miss soon after says more."""
    namesakes = {(node.op_type, name) for node in ours.nodes for name in node.output}
    for each in suspects[:_LONGEST_REWRITE]:
        if allowed < each.error < _CLOSE or (each.node.op_type, each.tensor) in namesakes:
            return each
    return suspects[0]


class _Likenesses:
    def __init__(self, values: Arrays) -> None:
        self._values = values
        self._by_size: dict[int, list[tuple[float, str]]] = defaultdict(list)
        for name, array in values.items():
            self._by_size[array.size].append((_size_of(array), name))

    def of(self, array: Array) -> tuple[float, str]:
        """The error from the nearest tensor, and its name. A sample rules most of them out."""
        if array.dtype.kind != "f" or not array.size:
            return math.inf, ""
        flat, step, size = array.reshape(-1), array.size // 2000 | 1, _size_of(array)
        sampled = [
            (relative_error(flat[::step], self._values[name].reshape(-1)[::step]), name)
            for own, name in self._by_size[array.size]
            if self._values[name].dtype.kind == "f" and (own >= HUGE or own / 4 <= size <= 4 * own)
        ]
        best = [name for _, name in sorted(sampled)[:4]]
        errors = [(relative_error(flat, self._values[name].reshape(-1)), name) for name in best]
        return min(errors, default=(math.inf, ""))


def _size_of(array: Array) -> float:
    return norm(array) if array.dtype.kind == "f" else 0


def _described(node: onnx.NodeProto, values: Arrays) -> dict[str, object]:
    def typed(names: list[str]) -> list[list[str]]:
        return [[x, values[x].dtype.name, spelt(values[x].shape)] for x in names if x in values]

    texts = (onnx.helper.printable_attribute(each).partition(" = ") for each in node.attribute)
    return {
        "op": node.op_type,
        "attributes": {name: value for name, _, value in texts},
        "inputs": typed(node.input),
        "outputs": typed(node.output),
    }
