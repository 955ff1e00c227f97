"""Comparisons of tensors, and the verdict that they add up to."""

from dataclasses import dataclass

from samegraph.graph.model import Graph
from samegraph.parity.cut import original_name
from samegraph.parity.distance import gradient_floors, relative_error
from samegraph.parity.evidence import Bounds
from samegraph.parity.observation import GRADIENT, OUTPUT, Observation
from samegraph.results import Parity

_SETTING = {
    "source": "the graph departs from its source module",
    "nodes": "fed the reference's inputs",
    "program": "each node is right alone, but not the whole program",
    "optimizer": "given three gradients",
    "dropout": "by its statistics",
}


@dataclass(frozen=True)
class Finding:
    node: str | None
    direction: str
    what: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def errors_between(graph: Graph, observed: Observation, expected: Observation) -> Bounds:
    floors = gradient_floors(graph, expected.get(GRADIENT, {}))
    return {
        kind: {
            name: relative_error(observed[kind][name], array, floors.get(name, 0))
            for name, array in expected[kind].items()
        }
        for kind in expected
    }


def compare(
    graph: Graph, observed: Observation, expected: Observation, bounds: Bounds
) -> list[Finding]:
    """In the order in which a fault spreads: forward from the first node, then back."""
    errors = errors_between(graph, observed, expected)
    forward: list[Finding] = []
    backward: list[Finding] = []
    for node in graph.nodes:
        for kind, group in errors.items():
            for name in (node.output,) if kind == OUTPUT else node.inputs:
                if name in group:
                    direction = "backward" if kind == GRADIENT else "forward"
                    what = (
                        "its output" if kind == OUTPUT else f"the {kind} of {original_name(name)}"
                    )
                    finding = Finding(node.name, direction, what, group[name], bounds[kind][name])
                    (backward if kind == GRADIENT else forward).append(finding)
    return forward + backward[::-1]


def failure(part: str, findings: list[Finding]) -> Parity | None:
    """The verdict on the first finding that is out of bounds, if there is one."""
    failed = [finding for finding in findings if not finding.passed]
    if not failed:
        return None
    first = failed[0]
    place = f" at node {first.node}" if first.node else ""
    others = len({finding.node for finding in failed}) - 1
    detail = (
        f"{first.direction} is wrong{place} ({_SETTING[part]}): {first.what} is off by"
        f" {first.error:.1e}, where {first.allowed:.1e} is allowed"
    )
    if others:
        detail += f"; {others} more {'node fails' if others == 1 else 'nodes fail'}"
    return Parity(
        verdict="fail",
        first_bad_node=first.node,
        part=part,
        direction=first.direction,
        detail=detail,
    )


def margin(findings: list[Finding]) -> dict[str, float]:
    closest = max(findings, key=lambda finding: finding.error / finding.allowed)
    return {"error": closest.error, "allowed": closest.allowed}
