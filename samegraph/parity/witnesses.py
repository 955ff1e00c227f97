"""Holds the reference itself to the model's source, lest all agree on a wrong graph."""

from dataclasses import replace
from pathlib import Path

from samegraph.contracts import Source
from samegraph.errors import summary
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.modes import for_inference
from samegraph.parity.distance import LEAST_BOUND, relative_error
from samegraph.parity.engines import ENGINES
from samegraph.parity.evidence import Case, Evidence
from samegraph.parity.findings import compare, failure
from samegraph.parity.observation import OUTPUT, observe
from samegraph.parity.reference import Reference
from samegraph.results import Parity

_EXACT_BOUND = 1e-9
_HALF_PRECISION_BOUND = 2.0**-9


def objection(
    reference: Reference,
    graph: Graph,
    inputs: Arrays,
    source: Source,
    recorded: Arrays,
    program: Case | None,
) -> Parity | None:
    """A module speaks for the mode at hand; a file and recorded values, for inference."""
    if source.module and program and (departure := _against_module(reference, program, source)):
        return departure
    asks_the_file = source.file and not (source.module and program)
    if not (asks_the_file or recorded):
        return None
    if graph.training or program is None:
        inferring = for_inference(graph)
        program = reference.program(inferring, {name: inputs[name] for name in inferring.inputs})
    departure = _against_file(program, Path(str(source.file))) if asks_the_file else None
    return departure or _against_recording(program, recorded)


def _against_module(reference: Reference, program: Case, source: Source) -> Parity | None:
    """An export rounds its constants to float32, so a user's module agrees only that far."""
    builder = reference.exact if source.is_exact else reference.rounding
    observed = observe(builder.build(program.graph, source), program.inputs)
    if source.is_exact:
        exact = {kind: dict.fromkeys(group, _EXACT_BOUND) for kind, group in observed.items()}
        program = replace(program, bounds=exact)
    return failure("source", compare(program, observed), program.graph)


def _against_file(program: Case, path: Path) -> Parity | None:
    """Each output must be confirmed by one engine. `program` infers."""
    doubted, bounds = dict(program.expected[OUTPUT]), program.bounds[OUTPUT]
    troubles, opinions = [], []
    for name, engine in ENGINES.items():
        try:
            values = engine(path, program.inputs, list(doubted))
        except Exception as error:
            troubles.append(f"{name}: {summary(error)}")
            continue
        doubted = {k: x for k, x in doubted.items() if relative_error(values[k], x) > bounds[k]}
        if not doubted:
            return None
        troubles.append(f"{name} differs at {next(iter(doubted))}")
        opinions.append(values)
    if len(opinions) < len(ENGINES):
        detail = f"no engine confirms how the file was read ({'; '.join(troubles)})"
        return Parity(verdict="inconclusive", part="source", detail=detail)
    findings = compare(replace(program, expected={OUTPUT: doubted}), {OUTPUT: opinions[0]})
    return failure("source", findings, program.graph)


def _against_recording(program: Case, recorded: Arrays) -> Parity | None:
    bounds = {
        name: max(program.bounds[OUTPUT][name], _least_bound(array.dtype.name))
        for name, array in recorded.items()
    }
    expected = {name: program.expected[OUTPUT][name] for name in recorded}
    case = replace(program, expected={OUTPUT: expected}, bounds={OUTPUT: bounds})
    return failure("expect", compare(case, {OUTPUT: recorded}), program.graph)


def _least_bound(dtype: str) -> float:
    return _HALF_PRECISION_BOUND if dtype == "float16" else LEAST_BOUND


def without_reference(
    graph: Graph, path: Path, inputs: Arrays, recorded: Arrays, evidence: Evidence
) -> Parity:
    """Leave something for the backends of an opaque graph to be measured against."""
    reason, (other, engine) = f"there is no reference: {graph.opaque}", next(iter(ENGINES.items()))
    try:
        expected = recorded or engine(path, inputs, graph.outputs)
    except Exception as error:
        return Parity(detail=f"{reason}; nor does {other} run it ({summary(error)})")
    evidence.add_program(Case(graph, inputs, {OUTPUT: expected}, {}), {})
    other = "the recorded values" if recorded else other
    return Parity(detail=f"{reason}. Its outputs differ from those of {other}")
