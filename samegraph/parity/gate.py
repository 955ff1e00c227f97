"""Holds one backend to the reference's evidence, from the sharpest check to the broadest."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from samegraph.executable import Builder, Executable
from samegraph.graph.model import Graph
from samegraph.parity.distance import LEAST_BOUND
from samegraph.parity.dropout import check_dropout
from samegraph.parity.evidence import Case, Evidence
from samegraph.parity.findings import (
    Finding,
    by_size_where_blind,
    compare,
    errors_between,
    failure,
    margin,
    node_shares,
)
from samegraph.parity.noise import retry_weights
from samegraph.parity.observation import (
    GRADIENT,
    OUTPUT,
    STATISTIC,
    observe,
    repeated,
    statistic_changes,
)
from samegraph.parity.updates import STEP_LEARNING_RATE, check_optimizer, check_step
from samegraph.precisions import is_narrow
from samegraph.results import Parity


def judge(
    builder: Builder, graph: Graph, evidence: Evidence, program: Callable[[], Executable]
) -> Parity:
    """`program` gives the program to be timed for `graph`, with dropout off."""
    if graph.opaque:
        return _unverified(program(), evidence)
    margins: dict[str, dict[str, float]] = {}
    shares: dict[str, float] = {}
    doubts: list[str] = []
    for part, findings in _checks(builder, graph, evidence, program):
        if is_narrow(evidence.precision):
            findings, blind = by_size_where_blind(findings)
            doubts += [f"{part} ({direction})" for direction in blind]
        if part == "nodes":
            shares = node_shares(findings)
        if verdict := failure(part, findings, graph):
            return replace(verdict, margins=margins, node_shares=shares)
        if findings:
            margins[part] = margin(findings)
    passed = Parity(verdict="pass", by_size_alone=doubts)
    return replace(evidence.objection or passed, margins=margins, node_shares=shares)


def _unverified(executable: Executable, evidence: Evidence) -> Parity:
    """With no reference there is no bound, only the distance from another evaluation."""
    parity, case = evidence.objection, evidence.program()
    assert parity is not None
    observed = observe(executable, case.inputs) if case else None
    if case and observed:
        error = max(errors_between(observed, case.expected, {})[OUTPUT].values())
        parity.detail = f"{parity.detail} by {error:.1e}"
        parity.error = error if math.isfinite(error) else None
    return parity


def _checks(
    builder: Builder, graph: Graph, evidence: Evidence, program: Callable[[], Executable]
) -> Iterator[tuple[str, list[Finding]]]:
    # First, so that a refusal lists all that the whole graph lacks.
    case = evidence.program()
    executable = program() if case else None
    alone = builder.for_lone_nodes()
    findings = [
        finding
        for nodes in evidence.nodes()
        for finding in compare(nodes, observe(alone.build(nodes.graph), nodes.inputs), graph)
    ]
    # Here no error spreads, so the first node in the file comes first.
    position = {node.output: index for index, node in enumerate(graph.nodes)}
    yield "nodes", sorted(findings, key=lambda each: position[each.node.output] if each.node else 0)
    yield "dropout", check_dropout(builder, graph)
    if case and executable:
        if graph.training and not executable.runner.missing_iteration:
            yield "optimizer", check_optimizer(builder)
        case = enlarged(case, executable.graph, executable.runner.target.precision)
        findings = _check_program(executable, case)
        cleared = _off_the_kink(executable, case, findings)
        yield ("nudged", cleared) if cleared else ("program", findings)


def _off_the_kink(executable: Executable, case: Case, findings: list[Finding]) -> list[Finding]:
    """The findings of a run that passes with its weights a few roundings away, if one is needed.

    A backend's rounding can flip a ReLU that none of the reference's nudges reached. A nudge then
    flips it back, but mends no fault. One that comes and goes by itself gets no such chance.
    """
    graph, target = executable.graph, executable.runner.target
    failed = {finding.direction for finding in findings if not finding.passed}
    if "backward" not in failed or "forward" in failed or target.precision != "fp32":
        return []
    if all(finding.passed for finding in _check_program(executable, case)):
        return []
    for weights in retry_weights(graph, target.seed):
        moved = Executable(replace(graph, weights=weights), executable.runner)
        again = _check_program(moved, case)
        if all(finding.passed for finding in again):
            return again
    return []


def _check_program(executable: Executable, case: Case) -> list[Finding]:
    graph = executable.graph
    findings = compare(case, observe(executable, case.inputs))
    if graph.training and not executable.runner.missing_iteration:
        findings += _check_iteration(executable, case)
    return findings


def _check_iteration(executable: Executable, case: Case) -> list[Finding]:
    # With no update to show for it, only its gradients prove that the step ran backward.
    has_no_update = executable.runner.target.optimizer.name == "none"
    if has_no_update:  # so those of the pass before must not be left standing
        scale = executable.runner.loss_scale
        observe(executable, {name: np.zeros_like(array) for name, array in case.inputs.items()})
        executable.feed(case.inputs)
        executable.runner.loss_scale = scale
    executable.restart(learning_rate=STEP_LEARNING_RATE)
    executable.runner.iteration()
    state = executable.state()
    stepped = {OUTPUT: executable.outputs(), STATISTIC: statistic_changes(executable, state)}
    if has_no_update:
        stepped[GRADIENT] = executable.gradients()
    expected = {kind: case.expected[kind] for kind in stepped}
    return compare(replace(case, expected=expected), stepped) + check_step(executable, case, state)


def enlarged(case: Case, graph: Graph, precision: str) -> Case:
    if all(case.graph.types[name] == graph.types[name] for name in graph.inputs):
        return case
    small, large = (each.types[graph.inputs[0]].shape[0] for each in (case.graph, graph))
    # Training sums over the batch, and rounding grows with the root of a sum's length.
    least = LEAST_BOUND * (math.sqrt(large / small) if graph.training else 1)
    least *= precision != "fp64"
    return Case(
        graph,
        repeated(case.inputs, small, large),
        case.expected | {OUTPUT: repeated(case.expected[OUTPUT], small, large)},
        {
            kind: {name: max(bound, least) for name, bound in group.items()}
            for kind, group in case.bounds.items()
        },
        case.floors,
    )
