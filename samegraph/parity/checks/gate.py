"""Checks one backend against the reference data, from single nodes up to the whole program.

The *reference* is the model's graph, evaluated in float64. Its data is a set of *cases*: each a
graph, its inputs, the expected results and their error bounds. A *part* is one of the gate's
checks, such as "nodes" or "program", and a *finding* is one error with its bound. A *narrow*
precision is tf32, fp16 or bf16. See docs/reference/parity.md.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.precisions import is_narrow
from samegraph.enums import Precision, Verdict
from samegraph.errors import OptimizerFault
from samegraph.graph.model import Graph
from samegraph.parity import findings, observation
from samegraph.parity.checks.dropout import check_dropout
from samegraph.parity.checks.low_precision import GroupChecker, compare_group
from samegraph.parity.checks.updates import STEP_LEARNING_RATE, check_optimizer, check_step
from samegraph.parity.distance import MIN_BOUND
from samegraph.parity.findings import Finding, compare, compare_nodes
from samegraph.parity.observation import GRADIENT, OUTPUT, STATISTIC, observe, outputs_of, repeated
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.parity.scatters import inconclusive_if_undefined
from samegraph.parity.sums import growth_of_rounding, min_program_bounds
from samegraph.results.records import Parity

_Executable = TypeVar("_Executable", bound=Executable)
_Check = tuple[str, list[Finding]]
"""The name of one part of the gate, and its findings."""
# `enlarged` takes a bound up to this to come from rounding alone, and not from flipped decisions.
_WIDEST_SMOOTH_BOUND = 0.01


def check_graph(
    builder: ProgramBuilder,
    graph: Graph,
    reference_data: ReferenceData,
    program: Callable[[], Executable],
) -> Parity:
    """Run the parity gate on one backend, and return its verdict.

    `program` returns the program that will be timed for `graph`, but with dropout off. A training
    graph with an `unsupported_reason` is a PyTorch module, which is its own reference in float64.
    """
    if graph.stored_dtypes:
        parity = _check_low_precision(builder, graph, reference_data, program)
    else:
        checks = _checks(builder, graph, reference_data, program)
        parity = judge(checks, graph, reference_data.precision)
    reference_error = reference_data.reference_error
    # Agreeing with a wrong or insensitive reference is no pass, so return the verdict on the
    # reference instead. Keep the measurements of how near the errors came to their bounds.
    if parity.verdict == Verdict.PASS and reference_error:
        parity = replace(reference_error, margins=parity.margins, node_shares=parity.node_shares)
    # An exporter may itself have turned a well-defined scatter into an undefined one.
    if reference_error and reference_error.cause == "exporter":
        return parity
    return inconclusive_if_undefined(parity, reference_data.notes.undefined_nodes)


def judge(checks: Iterable[_Check], graph: Graph, precision: Precision) -> Parity:
    """Return the verdict on a sequence of checks, stopping at the first check that fails."""
    margins: dict[str, dict[str, float]] = {}
    shares: dict[str, float] = {}
    # The checks in which rounding left only the tensors' norms to compare.
    by_size: list[str] = []
    for part, found in checks:
        if is_narrow(precision) or graph.stored_dtypes:
            found, directions = findings.merge_into_norm_checks(found)
            by_size += [f"{part} ({direction})" for direction in directions]
        if part == "nodes":
            shares = findings.node_shares(found)
        if failure := findings.failure(part, found, graph):
            return replace(failure, margins=margins, node_shares=shares)
        if found:
            margins[part] = findings.margin(found)
    return Parity(verdict=Verdict.PASS, margins=margins, node_shares=shares, by_size_alone=by_size)


def _check_low_precision(
    builder: ProgramBuilder, graph: Graph, data: ReferenceData, program: Callable[[], Executable]
) -> Parity:
    """The verdict on a quantised or half-precision file: its nodes, their groups, and the whole."""
    groups = GroupChecker(builder, data)
    # The whole program is built first, so that a backend that cannot run it says so.
    whole = data.program()
    executable = program() if whole else None

    def checks() -> Iterator[_Check]:
        # Check QuantizeLinear and DequantizeLinear first, since the other nodes' cases use them.
        found = groups.check("conversions")
        if all(finding.passed for finding in found):
            found += groups.check("nodes")
        yield "nodes", found
        yield "fusions", groups.check("fusions")
        if whole and executable:
            case = enlarged(whole, graph, Precision.FP32)
            yield "program", compare_group(case, outputs_of(executable, case.inputs))

    parity = judge(checks(), graph, Precision.FP32)
    if parity.verdict == Verdict.PASS and (unchecked := groups.unchecked()):
        return findings.inconclusive(unchecked)
    return parity


def _checks(
    builder: ProgramBuilder, graph: Graph, data: ReferenceData, program: Callable[[], Executable]
) -> Iterator[_Check]:
    """Run the parts of the gate one after another, and yield the name and findings of each."""
    # The whole program is built first, so that `Unsupported` lists all that the backend lacks.
    case = data.program()
    executable = program() if case or graph.unsupported_reason else None
    alone = builder.for_lone_nodes()
    found = [
        finding
        for nodes in data.cases("nodes")
        for finding in compare_nodes(nodes, observe(alone.build(nodes.graph), nodes.inputs), graph)
    ]
    # No error spreads between isolated nodes, so they are reported in the order of the file.
    position = {node.output: index for index, node in enumerate(graph.nodes)}
    yield "nodes", sorted(found, key=lambda each: position[each.node.output] if each.node else 0)
    yield "dropout", check_dropout(builder, graph)
    # The remaining parts need the whole program's case. There is none if, for example, a training
    # graph has no parameters.
    if not (case and executable):
        return
    # `missing_iteration` is set if the runner cannot take a whole training step.
    if graph.training and not executable.runner.missing_iteration:
        yield "optimizer", check_optimizer(builder)
    yield "program", _check_program(executable, case)
    # Skip the remaining parts in a narrow precision, where they might overflow. The backend has
    # already passed them in fp32.
    if is_narrow(data.precision):
        return
    # These last two parts have cases only where "program" would not reveal a fault. They use scaled
    # inputs, and runs of consecutive nodes (see `reference/sensitivity.py`).
    for scaled in data.cases("rescaled"):
        yield "rescaled", _check_program(executable, scaled)
    found = []
    for segment in data.cases("segments"):
        built = builder.build(segment.graph, segment.source)
        found += compare(segment, observe(built, segment.inputs))
    yield "segments", found


def at_weights_of(case: Case, executable: _Executable) -> _Executable:
    """Wrap a training program so that it restarts from the case's weights instead of its own."""
    graph = executable.graph
    state = {name: case.graph.weights[name] for name in graph.state if graph.training}
    return type(executable)(replace(graph, weights=graph.weights | state), executable.runner)


def _check_program(executable: Executable, case: Case) -> list[Finding]:
    executable = at_weights_of(case, executable)
    case = enlarged(case, executable.graph, executable.runner.target.precision)
    found = compare(case, observe(executable, case.inputs))
    if executable.graph.training and not executable.runner.missing_iteration:
        found += _check_iteration(executable, case)
    return found


def _check_iteration(executable: Executable, case: Case) -> list[Finding]:
    """Check one full training iteration: its outputs, running statistics and weight update."""
    # Without an optimiser no weight changes, so only the gradients show that the iteration ran the
    # backward pass. First overwrite the previous gradients, by a pass on inputs of zeros.
    has_no_update = executable.runner.target.optimizer.name == "none"
    if has_no_update:
        # Keep fp16's loss scale, which `observe` would fit to the zeros.
        scale = executable.runner.loss_scale
        observe(executable, {name: np.zeros_like(array) for name, array in case.inputs.items()})
        executable.feed(case.inputs)
        executable.runner.loss_scale = scale
    executable.restart(learning_rate=STEP_LEARNING_RATE)
    executable.runner.iteration()
    state = executable.state()
    stepped = {OUTPUT: executable.outputs()}
    stepped[STATISTIC] = observation.statistic_changes(executable, state)
    if has_no_update:
        stepped[GRADIENT] = executable.gradients()
    expected = {kind: case.expected[kind] for kind in stepped}
    return compare(replace(case, expected=expected), stepped) + check_step(executable, case, state)


def enlarged(case: Case, graph: Graph, precision: Precision) -> Case:
    """Adapt a case to the larger batch of `graph`.

    Its samples are repeated, and its bounds are widened for the longer sums.
    """
    if all(case.graph.types[name] == graph.types[name] for name in graph.inputs):
        return case
    small, large = (each.types[graph.inputs[0]].shape[0] for each in (case.graph, graph))
    least = min_program_bounds(graph)
    growth = growth_of_rounding(case.graph, graph)
    if graph.training:  # the loss and gradients sum over the batch
        least = {kind: max(x, MIN_BOUND * math.sqrt(large / small)) for kind, x in least.items()}
    if precision == Precision.FP64:
        least = dict.fromkeys(least, 0)
    elif is_narrow(precision):  # do not widen: rounding the operands dwarfs any sum's error
        growth = 1

    def grown(kind: str, name: str) -> float:
        bound = case.bounds[kind][name]
        for_sums = case.sum_bounds.get(name, 0) * growth if precision != Precision.FP64 else 0
        # Scale the bound by `growth`, up to a limit. A bound above that limit comes from flipped
        # decisions (as in a ReLU or max pool), and grows only with the square root of their number.
        smooth = min(bound * growth, _WIDEST_SMOOTH_BOUND)
        return max(least[kind], for_sums, smooth, bound * math.sqrt(growth))

    outputs = case.expected[OUTPUT]
    # Grow the per-element scales (`exponents`) with the outputs. An output's floor, the minimum
    # divisor of its error, is a norm, and so grows with the square root of the output's size.
    exponents = {
        name: np.broadcast_to(array, outputs[name].shape)
        for name, array in case.exponents.get(OUTPUT, {}).items()
    }
    floors = case.floors | {
        name: case.floors[name] * math.sqrt(graph.types[name].size / array.size)
        for name, array in outputs.items()
        if name in case.floors
    }
    return Case(
        graph,
        repeated(case.inputs, small, large),
        case.expected | {OUTPUT: repeated(outputs, small, large)},
        {kind: {name: grown(kind, name) for name in group} for kind, group in case.bounds.items()},
        floors,
        {OUTPUT: repeated(exponents, small, large)},
    )


def check_node_group(builder: ProgramBuilder, case: Case) -> Parity:
    """The verdict on a program that is built from the case's own graph or file.

    After a failure, `execution/diagnosis.py` has this run on groups of nodes to locate the fault.
    """
    try:
        observed = observe(builder.build(case.graph, case.source), case.inputs)
    except OptimizerFault as error:
        return findings.load_failure(error)
    found = compare_group(case, observed[OUTPUT]) if case.nodes else compare(case, observed)
    if is_narrow(builder.target.precision) or case.nodes:
        found, _ = findings.merge_into_norm_checks(found)
    return findings.failure("segments", found, case.graph) or Parity(verdict=Verdict.PASS)
