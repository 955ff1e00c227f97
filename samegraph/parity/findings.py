"""Compares a backend's tensors with the expected ones, and turns the results into a verdict.

A *case* holds a graph, its inputs, the expected results and their error bounds. A *part* is one of
the parity gate's checks, such as "nodes" (each node alone) or "program" (the whole model). A
tensor's *kind* is output, gradient or running statistic. `samegraph.parity` defines other terms.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from samegraph.enums import Verdict
from samegraph.errors import OptimizerFault
from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.shapes import Shape, format_shape
from samegraph.parity.distance import MAX_USEFUL_BOUND, distance, norm, relative_error
from samegraph.parity.observation import GRADIENT, OUTPUT, Observation
from samegraph.parity.reference_data import Bounds, Case
from samegraph.results.records import Parity

# By part: the text in the brackets of "forward is wrong (...)".
_PART_DESCRIPTIONS = {
    "source": "the imported graph differs from the original model",
    "expect": "the model differs from the outputs in --expect",
    "nodes": "run alone, on the reference's inputs",
    "fusions": "in a group of nodes that the engine may fuse",
    "left-out": "run alone, against ONNX Runtime and ONNX's reference evaluator",
    "whole": "in the whole model, against ONNX Runtime without optimisations",
    "program": "in the whole program",
    "rescaled": "in the whole program, with the inputs multiplied by a power of two",
    "segments": "in a run of consecutive nodes",
    "optimizer": "after three optimiser steps on test gradients",
    "exchange": "after three optimiser steps on different test gradients in each replica",
    "replicas": "one replica is right alone, but not all together",
    "own-cache": "the model's own step with its cache differs from its prefill of the same tokens",
    "prefill": "in prefill",
    "cache": "in the first step with the cache, against a prefill of the same tokens",
    "steps": "in a later step with the cache, against a prefill of the same tokens",
    "dropout": "judged by the statistics of the dropout mask",
}
_MAX_ERROR_RATIO = 1e9  # stands in for an error that is not finite, which JSON cannot hold


@dataclass(frozen=True)
class Finding:
    """The result of one comparison: its error, and the error that is allowed."""

    node: Node | None
    """The node. Set only if it was checked alone, so that no other node caused the error."""
    direction: str
    """One of "forward", "backward" and "update"."""
    what: str
    """A description of what was compared, such as "the gradient of w", for messages."""
    error: float
    allowed: float
    norms: tuple[float, float] | None = None
    """The actual and the expected norm. Set only where `merge_into_norm_checks` needs them."""
    absolute: float | None = None
    """The largest absolute difference between an actual and an expected element."""
    shapes: tuple[Shape, Shape] | None = None
    """The actual and the expected shape, if they differ."""
    unit: str = ""
    """What `error` counts, if it is not a relative error."""

    @property
    def passed(self) -> bool:
        """Whether the error is within its bound."""
        return self.error <= self.allowed

    def as_failure(self, part: str, detail: str) -> Parity:
        """A failed verdict for that part of the gate, with this finding's errors and bound."""
        return Parity(
            verdict=Verdict.FAIL,
            part=part,
            direction=self.direction,
            detail=detail,
            error=finite_or_none(self.error),
            absolute_error=finite_or_none(self.absolute),
            allowed=self.allowed,
        )

    def __str__(self) -> str:
        if self.shapes:
            actual, expected = map(format_shape, self.shapes)
            return f"{self.what} has the shape {actual}, not {expected}"
        if not math.isfinite(self.error):
            return f"{self.what} differs by a NaN or an infinity"
        if self.unit:
            error = f"{self.error:.3g} {self.unit}"
            return f"{self.what} is off by {error}, where {self.allowed:.3g} is allowed"
        absolute = "" if self.absolute is None else f" ({self.absolute:.1e} absolute)"
        error = f"{self.error:.1e}{absolute}"
        return f"{self.what} is off by {error}, where {self.allowed:.1e} is allowed"


def errors_between(actual: Observation, expected: Observation, floors: dict[str, float]) -> Bounds:
    """The relative error of each tensor in `expected`, by kind and then by name."""
    return {
        kind: {
            name: relative_error(actual[kind][name], array, floors.get(name, 0))
            for name, array in expected[kind].items()
        }
        for kind in expected
    }


def compare(case: Case, observed: Observation) -> list[Finding]:
    """Compare the results of a graph that ran as a whole with the expected ones.

    The findings come in the order of computation: the forward results, then the gradients from last
    to first. No finding names a node, since errors spread from node to node.
    """
    forward: list[Finding] = []
    backward: list[Finding] = []
    for kind, group in case.expected.items():
        for name in group:
            what = f"the output {name}" if kind == OUTPUT else f"the {kind} of {name}"
            finding = _finding(case, observed, kind, name, what)
            (backward if kind == GRADIENT else forward).append(finding)
    return forward + backward[::-1]


def compare_nodes(case: Case, observed: Observation, original: Graph) -> list[Finding]:
    """Compare the results of isolated nodes, and report them by the `original` graph's names."""
    originals = {node.output: node for node in original.nodes}
    findings = []
    for node in case.graph.nodes:
        source = originals.get(node.output, node)
        for kind, group in case.expected.items():
            names = (
                (node.outputs, source.outputs) if kind == OUTPUT else (node.inputs, source.inputs)
            )
            for name, known_as in zip(*names, strict=True):
                if name in group:
                    what = "its output" if kind == OUTPUT else f"the {kind} of {known_as}"
                    findings.append(
                        replace(_finding(case, observed, kind, name, what), node=source)
                    )
    return findings


def _finding(case: Case, observed: Observation, kind: str, name: str, what: str) -> Finding:
    actual, expected = observed[kind][name], case.expected[kind][name]
    # The floor is the smallest denominator of the relative error. The exponents give each element
    # its own scale, as a power of two, so that large elements do not hide errors in small ones.
    exponents = case.exponents.get(kind, {}).get(name)
    relative, absolute = distance(actual, expected, case.floors.get(name, 0), exponents)
    direction = "backward" if kind == GRADIENT else "forward"
    finding = Finding(None, direction, what, relative, case.bounds[kind][name], absolute=absolute)
    if actual.shape != expected.shape:
        return replace(finding, shapes=(actual.shape, expected.shape))
    return with_norms(finding, actual, expected)


def with_norms(finding: Finding, actual: Array, expected: Array) -> Finding:
    """Add both tensors' norms to a finding whose bound is too wide to detect a fault."""
    if finding.allowed <= MAX_USEFUL_BOUND:
        return finding
    return replace(finding, norms=(norm(actual), norm(expected)))


def merge_into_norm_checks(findings: list[Finding]) -> tuple[list[Finding], list[str]]:
    """Replace the findings whose bounds are too wide with a check of their combined norm.

    In a narrow precision, rounding error can dominate a tensor. Then only its norm is checked,
    which must be within a factor of two of the expected norm. Returns the new findings, and the
    directions (such as backward) that got such a check.
    """
    by_direction: dict[str, list[tuple[float, float]]] = {}
    for finding in findings:
        if finding.norms:
            by_direction.setdefault(finding.direction, []).append(finding.norms)
    kept = [finding for finding in findings if not finding.norms]
    for direction, norms in by_direction.items():
        actual, expected = (math.hypot(*side) for side in zip(*norms, strict=True))
        is_comparable = 0 < actual < math.inf and expected
        error = abs(math.log2(actual / expected)) if is_comparable else math.inf
        kept.append(Finding(None, direction, "log2 of the results' norm", error, 1))
    return kept, list(by_direction)


def failure(part: str, findings: list[Finding], graph: Graph) -> Parity | None:
    """The failed verdict for the first finding that is out of bounds, if there is one."""
    failed = [finding for finding in findings if not finding.passed]
    if not failed:
        return None
    first = failed[0]
    bad_nodes = list(dict.fromkeys(finding.node.name for finding in failed if finding.node))
    where = f" at node {first.node.name}" if first.node else ""
    detail = f"{first.direction} is wrong{where} ({_PART_DESCRIPTIONS[part]}): {first}"
    if (others := len(bad_nodes) - 1) > 0:
        detail += f"; {others} more {'node fails' if others == 1 else 'nodes fail'}"
    parity = first.as_failure(part, detail)
    if first.node:
        parity = at_node(parity, first.node.name, describe_node(first.node, graph), cause="kernel")
    # List every failing node, where `at_node` listed only the first.
    return replace(parity, bad_nodes=bad_nodes)


def at_node(parity: Parity, name: str, description: dict[str, Any], cause: str) -> Parity:
    """Copy the verdict, adding the one node at fault and the cause (see `Parity.cause`)."""
    return replace(parity, first_bad_node=name, bad_nodes=[name], node=description, cause=cause)


def inconclusive(detail: str) -> Parity:
    """The verdict where the checks are not sensitive enough to show a fault."""
    # Result files call this part "power", as in the statistical power of a test.
    return Parity(verdict=Verdict.INCONCLUSIVE, part="power", detail=detail)


def load_failure(error: OptimizerFault) -> Parity:
    """The verdict on a program that the backend's own graph optimiser could not load."""
    return Parity(verdict=Verdict.FAIL, part="load", cause="optimizer", detail=str(error))


def finite_or_none(error: float | None) -> float | None:
    """The error, or None if it is NaN or infinite, which JSON cannot hold."""
    return error if error is not None and math.isfinite(error) else None


def describe_node(node: Node, graph: Graph) -> dict[str, Any]:
    """Describe a node in the form of `Parity.node`."""

    def typed(names: tuple[str, ...]) -> list[list[str]]:
        return [[x, graph.types[x].dtype, format_shape(graph.types[x].shape)] for x in names if x]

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
    """For each node, the largest ratio of an error to its bound. Above 1, the node fails."""
    ratios: dict[str, float] = {}
    for finding in findings:
        if finding.node:
            ratio = finding.error / finding.allowed
            ratio = float(f"{ratio:.3g}") if ratio < _MAX_ERROR_RATIO else _MAX_ERROR_RATIO
            ratios[finding.node.name] = max(ratio, ratios.get(finding.node.name, 0))
    return ratios
