"""Checks a backend on a model that has a canonical graph only in part, or not at all.

The *readable part* is checked as any model is. The nodes that are *left out* of it are compared
between engines, and so is the *whole* model.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samegraph.backends.contracts import Source
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.enums import Verdict
from samegraph.errors import NeedsOnnxEngine
from samegraph.graph.model import Array, Graph
from samegraph.parity import findings
from samegraph.parity.checks.gate import check_graph
from samegraph.parity.checks.low_precision import GroupChecker
from samegraph.parity.left_out import Handling
from samegraph.parity.observation import OUTPUT, Observation, observe
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.results.records import Parity


def check_in_parts(
    builder: ProgramBuilder, graph: Graph, data: ReferenceData, program: Callable[[], Executable]
) -> Parity:
    """Return the verdict on an inference graph with an `unsupported_reason`."""
    if (left_out := data.notes.left_out) is None:
        return _unverified(program(), data)
    readable = data.readable_graph()
    try:
        whole = program()
    except NeedsOnnxEngine:
        if readable is None or not left_out:
            raise
        whole = None
    parity = Parity(verdict=Verdict.PASS)
    if readable:
        source = Source(file=str(data.readable_file))
        parity = check_graph(builder, readable, data, lambda: builder.build(readable, source))
    if parity.verdict != Verdict.PASS:
        return parity
    parity = replace(parity, left_out_reasons=data.notes.left_out_reasons)
    if whole is None:
        return replace(parity, left_out=dict.fromkeys(left_out, Handling.UNSUPPORTED.value))
    checker = GroupChecker(builder, data)
    if failure := findings.failure("left-out", checker.check("left-out"), graph):
        return failure
    left_out |= dict.fromkeys(checker.refusals, Handling.REFUSED.value)
    return _with_whole_checked(replace(parity, left_out=left_out), whole, data)


def _with_whole_checked(parity: Parity, whole: Executable, data: ReferenceData) -> Parity:
    """Compare the model's own program with ONNX Runtime's run of its file, after the parts pass."""
    case = next(data.cases("whole"))
    observed = observe(whole, case.inputs)
    found = _compared(case, observed)
    if failure := findings.failure("whole", found, whole.graph):
        if set(parity.left_out.values()) <= {Handling.COMPARED, Handling.REFUSED}:
            return failure
        # ONNX Runtime itself may be wrong at a node that no other engine confirms.
        detail = f"{failure.detail}, and a second engine did not confirm every node"
        return replace(failure, verdict=Verdict.INCONCLUSIVE, detail=detail)
    uncompared = [name for name, bound in case.bounds[OUTPUT].items() if bound == math.inf]
    for name in uncompared:
        if problem := _implausibility(observed[OUTPUT][name], case.expected[OUTPUT][name]):
            detail = f"the output {name} of the whole model {problem}"
            return Parity(verdict=Verdict.FAIL, part="whole", direction="forward", detail=detail)
    # The parts were checked on the file, and only its outputs can show that a module is the same.
    if not found and not isinstance(whole.runner.program.native, str):
        detail = "the export passes in parts, but no output is stable enough to compare the module"
        return Parity(detail=detail)
    margins = parity.margins | ({"whole": findings.margin(found)} if found else {})
    return replace(parity, margins=margins, uncompared_outputs=uncompared)


def _compared(case: Case, observed: Observation) -> list[findings.Finding]:
    """The findings on the outputs that have a bound."""
    return [x for x in findings.compare(case, observed) if x.allowed < math.inf]


def _implausibility(actual: Array, recorded: Array) -> str | None:
    """What is wrong with an output whose values cannot be compared, if anything plainly is."""
    if actual.ndim != recorded.ndim:
        return f"has {actual.ndim} axes, not {recorded.ndim}"
    if np.isfinite(recorded).all() and not np.isfinite(actual).all():
        return "has a NaN or an infinity"
    return None


def _unverified(executable: Executable, data: ReferenceData) -> Parity:
    """For a model of which no node can be checked, report the distance from another evaluation.

    That evaluation is ONNX Runtime's. No bound is known, so the backend neither passes nor fails.
    """
    parity = data.reference_error
    case = next(data.cases("whole"), None)
    assert parity is not None
    # The stored detail ends "differ from those of ...", and this completes it with the distance.
    if not (case and parity.verdict == Verdict.SKIPPED):
        return parity
    if found := _compared(case, observe(executable, case.inputs)):
        worst = max(found, key=lambda finding: finding.error)
        parity.detail = f"{parity.detail} by {worst.error:.1e} ({worst.absolute:.1e} absolute)"
        parity.error = findings.finite_or_none(worst.error)
        parity.absolute_error = findings.finite_or_none(worst.absolute)
    return parity
