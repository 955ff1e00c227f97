"""Holds one process's replicas to the reference, each with a batch of its own.

The converter has passed the gate alone. What is left to show is that each replica takes its own
samples, and that all of them step by the mean of all their gradients.
"""

import math
import zlib
from dataclasses import replace

import numpy as np

from samegraph.backends.replicas import ReplicatedBuilder, ReplicatedExecutable
from samegraph.config.precisions import is_narrow
from samegraph.config.replication import ProcessRank
from samegraph.enums import Verdict
from samegraph.graph.model import Arrays
from samegraph.parity.checks.gate import at_weights_of, enlarged
from samegraph.parity.checks.updates import STEP_LEARNING_RATE, OptimizerTrial, check_step
from samegraph.parity.distance import norm
from samegraph.parity.findings import Finding, by_size_where_blind, compare, failure, margin
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC, statistic_changes
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.results.records import Parity


def check_replicas(
    builder: ReplicatedBuilder, program: ReplicatedExecutable, reference_data: ReferenceData
) -> tuple[Parity, list[dict[str, int]]]:
    """With the checksums of each replica's parameters after the step, for all to be compared.

    Every step is taken whatever is found, since the other processes wait for it.
    """
    place, graph = builder.replicator.place, program.graph
    each = [reference_data.of_replica(rank) for rank in range(place.replication.count)]
    found = {"exchange": _check_exchange(builder) if graph.training else []}
    found["replicas"], checksums = _check_step(program, place, each)
    margins, doubts = {}, []
    for part, findings in found.items():
        if is_narrow(reference_data.precision):
            findings, blind = by_size_where_blind(findings)
            doubts += [f"{part} ({direction})" for direction in blind]
        if verdict := failure(part, findings, graph):
            return verdict, checksums
        if findings:
            margins[part] = margin(findings)
    reference_error = next(filter(None, (own.reference_error for own in each)), None)
    return reference_error or Parity(
        verdict=Verdict.PASS, margins=margins, by_size_alone=doubts
    ), checksums


def _partners(place: ProcessRank, rank: int) -> range:
    """The replicas whose gradients this one steps by."""
    replication = place.replication
    return range(replication.count) if replication.exchanges else range(rank, rank + 1)


def _of_replica(rank: int, findings: list[Finding]) -> list[Finding]:
    return [replace(each, what=f"in replica {rank}, {each.what}") for each in findings]


def _check_exchange(builder: ReplicatedBuilder) -> list[Finding]:
    """On supplied gradients, where no flipped ReLU widens the bound."""
    place, trial = builder.replicator.place, OptimizerTrial(builder.target)
    steps = [trial.gradients() for _ in range(place.replication.count)]
    executable = builder.build(trial.graph)
    trial.run(executable, [steps[rank] for rank in place.ranks])
    findings = []
    for index, rank in enumerate(place.ranks):
        given = zip(*(steps[partner] for partner in _partners(place, rank)), strict=True)
        means = [_mean(list(step)) for step in given]
        findings += _of_replica(rank, trial.findings(executable.state_of(index), means))
    return findings


def _mean(gradients: list[Arrays]) -> Arrays:
    return {
        name: np.asarray(sum(x[name].astype(np.float64) for x in gradients) / len(gradients))
        for name in gradients[0]
    }


def _check_step(
    program: ReplicatedExecutable, place: ProcessRank, each: list[ReferenceData]
) -> tuple[list[Finding], list[dict[str, int]]]:
    cases = [case for own in each if (case := own.program())]
    if len(cases) < len(each):  # an objection says why
        return [], []
    program = at_weights_of(cases[0], program)
    graph, precision = program.graph, program.runner.target.precision
    cases = [enlarged(case, graph, precision) for case in cases]
    program.feed_each([cases[rank].inputs for rank in place.ranks])
    program.prepare_as_fed()
    program.restart(learning_rate=STEP_LEARNING_RATE)
    (program.runner.iteration if graph.training else program.runner.inference)()
    findings, checksums = [], []
    for index, (rank, outputs) in enumerate(zip(place.ranks, program.outputs_each(), strict=True)):
        case, observed, stepped = cases[rank], {OUTPUT: outputs}, []
        if graph.training:
            state = program.state_of(index)
            observed[STATISTIC] = statistic_changes(program, state)
            whole = _together([cases[partner] for partner in _partners(place, rank)])
            stepped = check_step(program, whole, state)
            checksums.append({k: zlib.crc32(state[k].tobytes()) for k in graph.parameters})
        expected = {kind: case.expected[kind] for kind in observed}
        findings += _of_replica(rank, compare(replace(case, expected=expected), observed) + stepped)
    # One replica's wrong outputs make every update wrong.
    return sorted(findings, key=lambda each: each.direction != "forward"), checksums


def _together(cases: list[Case]) -> Case:
    """The gradients of the whole batch. The replicas' noises are independent, and add as such."""
    gradients, count = _mean([case.expected[GRADIENT] for case in cases]), len(cases)
    floors, bounds = {}, {}
    for name, mean in gradients.items():
        own_floors = [case.floors.get(name, 0) for case in cases]
        floors[name] = math.hypot(*own_floors) / count
        sizes = [max(norm(x.expected[GRADIENT][name]), x.floors.get(name, 0)) for x in cases]
        cancelling = math.hypot(*sizes) / count / (max(norm(mean), floors[name]) or math.inf)
        bounds[name] = max(case.bounds[GRADIENT][name] for case in cases) * max(1, cancelling)
    return Case(cases[0].graph, {}, {GRADIENT: gradients}, {GRADIENT: bounds}, floors)
