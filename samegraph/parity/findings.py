"""Comparisons of tensors, and the verdict that they add up to."""

import math
from dataclasses import dataclass, replace
from typing import Any

from samegraph.enums import Verdict
from samegraph.errors import OptimizerFault
from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.shapes import Shape, format_shape
from samegraph.parity.distance import WIDEST_BOUND, distance, norm, relative_error
from samegraph.parity.observation import GRADIENT, OUTPUT, Observation
from samegraph.parity.reference_data import Bounds, Case
from samegraph.results.records import Parity

_SETTING = {
    "source": "the graph departs from its source",
    "expect": "the model departs from the recorded values",
    "nodes": "fed the reference's inputs",
    "program": "in the whole program",
    "rescaled": "in the whole program, on rescaled inputs",
    "segments": "in a segment of the program",
    "optimizer": "given three gradients",
    "exchange": "given three gradients on each replica",
    "replicas": "one replica is right alone, but not all together",
    "dropout": "by its statistics",
}
_BEYOND_ALL_BOUNDS = 1e9  # stands in for an error that is not finite, which JSON cannot hold


@dataclass(frozen=True)
class Finding:
    node: Node | None
    """Only where the node was checked alone, so that an error is its own."""
    direction: str
    what: str
    error: float
    allowed: float
    norms: tuple[float, float] | None = None
    """Of the tensor and of the right one, where the bound is too wide to tell anything."""
    absolute: float | None = None
    """The largest difference between two elements."""
    shapes: tuple[Shape, Shape] | None = None
    """Of the tensor and of the right one, if they differ."""

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        if self.shapes:
            actual, expected = map(format_shape, self.shapes)
            return f"{self.what} has the shape {actual}, not {expected}"
        if not math.isfinite(self.error):
            return f"{self.what} differs by a NaN or an infinity"
        absolute = "" if self.absolute is None else f" ({self.absolute:.1e} absolute)"
        return (
            f"{self.what} is off by {self.error:.1e}{absolute}, where {self.allowed:.1e} is allowed"
        )


def errors_between(
    observed: Observation, expected: Observation, floors: dict[str, float]
) -> Bounds:
    return {
        kind: {
            name: relative_error(observed[kind][name], array, floors.get(name, 0))
            for name, array in expected[kind].items()
        }
        for kind in expected
    }


def compare(case: Case, observed: Observation) -> list[Finding]:
    """A connected graph's results, forward first. No finding names a node, since errors spread."""
    forward: list[Finding] = []
    backward: list[Finding] = []
    for kind, group in case.expected.items():
        for name in group:
            what = f"the output {name}" if kind == OUTPUT else f"the {kind} of {name}"
            finding = _finding(case, observed, kind, name, what)
            (backward if kind == GRADIENT else forward).append(finding)
    return forward + backward[::-1]


def compare_nodes(case: Case, observed: Observation, original: Graph) -> list[Finding]:
    """The results of nodes that were cut apart, in the names of the `original` graph."""
    originals = {node.output: node for node in original.nodes}
    findings = []
    for node in case.graph.nodes:
        whole = originals.get(node.output, node)
        for kind, group in case.expected.items():
            names = (node.outputs, whole.outputs) if kind == OUTPUT else (node.inputs, whole.inputs)
            for name, known_as in zip(*names, strict=True):
                if name in group:
                    what = "its output" if kind == OUTPUT else f"the {kind} of {known_as}"
                    findings.append(replace(_finding(case, observed, kind, name, what), node=whole))
    return findings


def _finding(case: Case, observed: Observation, kind: str, name: str, what: str) -> Finding:
    actual, expected = observed[kind][name], case.expected[kind][name]
    exponents = case.exponents.get(kind, {}).get(name)
    relative, absolute = distance(actual, expected, case.floors.get(name, 0), exponents)
    direction = "backward" if kind == GRADIENT else "forward"
    finding = Finding(None, direction, what, relative, case.bounds[kind][name], absolute=absolute)
    if actual.shape != expected.shape:
        return replace(finding, shapes=(actual.shape, expected.shape))
    return with_norms(finding, actual, expected)


def with_norms(finding: Finding, actual: Array, expected: Array) -> Finding:
    if finding.allowed <= WIDEST_BOUND:
        return finding
    return replace(finding, norms=(norm(actual), norm(expected)))


def by_size_where_blind(findings: list[Finding]) -> tuple[list[Finding], list[str]]:
    """A narrow precision can drown tensors in rounding. They must then have the right size, taken
    together. Also gives the directions in which that is all that could be asked.
    """
    blind: dict[str, list[tuple[float, float]]] = {}
    for finding in findings:
        if finding.norms:
            blind.setdefault(finding.direction, []).append(finding.norms)
    kept = [finding for finding in findings if not finding.norms]
    for direction, norms in blind.items():
        actual, expected = (math.hypot(*side) for side in zip(*norms, strict=True))
        is_comparable = 0 < actual < math.inf and expected
        error = abs(math.log2(actual / expected)) if is_comparable else math.inf
        kept.append(Finding(None, direction, "the size of the results, in doublings,", error, 1))
    return kept, list(blind)


def failure(part: str, findings: list[Finding], graph: Graph) -> Parity | None:
    """The verdict on the first finding that is out of bounds, if there is one."""
    failed = [finding for finding in findings if not finding.passed]
    if not failed:
        return None
    first, node = failed[0], failed[0].node
    bad_nodes = list(dict.fromkeys(finding.node.name for finding in failed if finding.node))
    place = f" at node {node.name}" if node else ""
    detail = f"{first.direction} is wrong{place} ({_SETTING[part]}): {first}"
    if (others := len(bad_nodes) - 1) > 0:
        detail += f"; {others} more {'node fails' if others == 1 else 'nodes fail'}"
    return Parity(
        verdict=Verdict.FAIL,
        first_bad_node=node.name if node else None,
        bad_nodes=bad_nodes,
        cause="kernel" if node else None,
        part=part,
        direction=first.direction,
        detail=detail,
        error=finite_or_none(first.error),
        absolute_error=finite_or_none(first.absolute),
        allowed=first.allowed,
        node=described(node, graph) if node else None,
    )


def load_failure(error: OptimizerFault) -> Parity:
    return Parity(verdict=Verdict.FAIL, part="load", cause="optimizer", detail=str(error))


def finite_or_none(error: float | None) -> float | None:
    return error if error is not None and math.isfinite(error) else None


def described(node: Node, graph: Graph) -> dict[str, Any]:
    """A canonical node as `Parity.node` holds it."""

    def typed(names: tuple[str, ...]) -> list[list[str]]:
        return [
            [name, graph.types[name].dtype, format_shape(graph.types[name].shape)] for name in names
        ]

    return {
        "op": node.op,
        "attributes": {name: str(value) for name, value in node.attributes.items()},
        "inputs": typed(node.inputs),
        "outputs": typed(node.outputs),
    }


def margin(findings: list[Finding]) -> dict[str, float]:
    """The error that came nearest to its bound, that bound, and that tensor's absolute error."""
    closest = max(findings, key=lambda finding: finding.error / finding.allowed)
    absolute = {} if closest.absolute is None else {"absolute": closest.absolute}
    return {"error": closest.error, "allowed": closest.allowed} | absolute


def node_shares(findings: list[Finding]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for finding in findings:
        if finding.node:
            share = finding.error / finding.allowed
            share = float(f"{share:.3g}") if share < _BEYOND_ALL_BOUNDS else _BEYOND_ALL_BOUNDS
            shares[finding.node.name] = max(share, shares.get(finding.node.name, 0))
    return shares
