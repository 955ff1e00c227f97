"""Checks one process's data-parallel replicas against the reference, each on its own batch.

The backend has already passed the gate with one replica. This checks that each replica reads its
own samples, and that all replicas update their weights by the mean of all their gradients.
"""

import math
import zlib
from dataclasses import replace

import numpy as np

from samegraph.backends.replicas import ReplicatedBuilder, ReplicatedExecutable
from samegraph.config.replication import ProcessRank
from samegraph.enums import Verdict
from samegraph.graph.model import Arrays
from samegraph.parity.checks.gate import at_weights_of, enlarged, judge
from samegraph.parity.checks.updates import STEP_LEARNING_RATE, OptimizerTrial, check_step
from samegraph.parity.distance import norm
from samegraph.parity.findings import Finding, compare
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC, statistic_changes
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.results.records import Parity


def check_replicas(
    builder: ReplicatedBuilder, program: ReplicatedExecutable, reference_data: ReferenceData
) -> tuple[Parity, list[dict[str, int]]]:
    """Return the verdict on the replicas, and checksums of each one's parameters after an update.

    The caller compares the checksums across all processes. Every training step is run even after a
    failure, since the other processes wait for this one in the all-reduce.
    """
    process = builder.replicator.process_rank
    data = [reference_data.of_replica(rank) for rank in range(process.replication.count)]
    # "exchange" is what result files call the all-reduce check.
    found = {"exchange": _check_all_reduce(builder) if program.graph.training else []}
    found["replicas"], checksums = _check_step(program, process, data)
    parity = judge(found.items(), program.graph, reference_data.precision)
    if parity.verdict == Verdict.FAIL:
        return replace(parity, margins={}), checksums
    reference_error = next(filter(None, (own.reference_error for own in data)), None)
    return reference_error or parity, checksums


def _peers(process: ProcessRank, rank: int) -> range:
    """The replicas whose gradients are averaged for this one's update."""
    replication = process.replication
    return range(replication.count) if replication.all_reduces else range(rank, rank + 1)


def _of_replica(rank: int, findings: list[Finding]) -> list[Finding]:
    return [replace(each, what=f"in replica {rank}, {each.what}") for each in findings]


def _check_all_reduce(builder: ReplicatedBuilder) -> list[Finding]:
    """Check the averaging on supplied gradients, which allow a tight bound as no ReLU can flip."""
    process = builder.replicator.process_rank
    trial = OptimizerTrial(builder.target)
    steps = [trial.gradients() for _ in range(process.replication.count)]
    executable = builder.build(trial.graph)
    trial.run(executable, [steps[rank] for rank in process.ranks])
    findings = []
    for index, rank in enumerate(process.ranks):
        given = zip(*(steps[peer] for peer in _peers(process, rank)), strict=True)
        means = [_mean(list(step)) for step in given]
        findings += _of_replica(rank, trial.findings(executable.state_of(index), means))
    return findings


def _mean(gradients: list[Arrays]) -> Arrays:
    return {
        name: np.asarray(sum(x[name].astype(np.float64) for x in gradients) / len(gradients))
        for name in gradients[0]
    }


def _check_step(
    program: ReplicatedExecutable, process: ProcessRank, data: list[ReferenceData]
) -> tuple[list[Finding], list[dict[str, int]]]:
    """Run one step on this process's replicas, and return the findings and the checksums.

    `data` has the reference data of every replica in all processes, by rank.
    """
    cases = [case for own in data if (case := own.program())]
    # Check nothing if a replica has no case. Its `reference_error` gives the reason.
    if len(cases) < len(data):
        return [], []
    program = at_weights_of(cases[0], program)
    graph = program.graph
    cases = [enlarged(case, graph, program.runner.target.precision) for case in cases]
    program.feed_each([cases[rank].inputs for rank in process.ranks])
    program.prepare_as_fed()
    program.restart(learning_rate=STEP_LEARNING_RATE)
    (program.runner.iteration if graph.training else program.runner.inference)()
    findings, checksums = [], []
    outputs = zip(process.ranks, program.outputs_each(), strict=True)
    for index, (rank, own_outputs) in enumerate(outputs):
        case = cases[rank]
        observed = {OUTPUT: own_outputs}
        stepped = []
        if graph.training:
            state = program.state_of(index)
            observed[STATISTIC] = statistic_changes(program, state)
            combined = _global_batch([cases[peer] for peer in _peers(process, rank)])
            stepped = check_step(program, combined, state)
            checksums.append({k: zlib.crc32(state[k].tobytes()) for k in graph.parameters})
        expected = {kind: case.expected[kind] for kind in observed}
        findings += _of_replica(rank, compare(replace(case, expected=expected), observed) + stepped)
    # Report forward results first, since one replica's wrong outputs make every update wrong.
    return sorted(findings, key=lambda each: each.direction != "forward"), checksums


def _global_batch(cases: list[Case]) -> Case:
    """Make the case of the mean gradient over these batches.

    The batches' errors are taken as independent, so they add in quadrature. Where the gradients
    cancel, their mean is small compared with that error, and its bound is widened to match.
    """
    gradients = _mean([case.expected[GRADIENT] for case in cases])
    count = len(cases)
    floors, bounds = {}, {}
    for name, mean in gradients.items():
        floors[name] = math.hypot(*(case.floors.get(name, 0) for case in cases)) / count
        sizes = [max(norm(x.expected[GRADIENT][name]), x.floors.get(name, 0)) for x in cases]
        cancelling = math.hypot(*sizes) / count / (max(norm(mean), floors[name]) or math.inf)
        bounds[name] = max(case.bounds[GRADIENT][name] for case in cases) * max(1, cancelling)
    return Case(cases[0].graph, {}, {GRADIENT: gradients}, {GRADIENT: bounds}, floors)
