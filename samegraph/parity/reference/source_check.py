"""Holds the reference itself to the model's source, lest all agree on a wrong graph."""

from dataclasses import replace
from pathlib import Path

from samegraph.backends.contracts import Source
from samegraph.enums import Precision, Verdict
from samegraph.errors import summary
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.modes import for_inference
from samegraph.parity.findings import compare, described, failure
from samegraph.parity.observation import OUTPUT, observe
from samegraph.parity.onnx_files.evaluators import EVALUATORS
from samegraph.parity.overflow import as_overflow
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference.exports import with_submodule
from samegraph.parity.reference_data import Case
from samegraph.parity.scales import for_narrow_precision
from samegraph.results.records import Parity

_EXACT_BOUND = 1e-9
_HALF_PRECISION_BOUND = 2.0**-9


def reference_error(
    reference: Reference,
    graph: Graph,
    inputs: Arrays,
    source: Source,
    recorded: Arrays,
    program: Case | None,
) -> Parity | None:
    """A module speaks for the mode at hand; a file and recorded values, for inference."""
    if graph.unsupported_reason:  # the module itself is the reference
        return None
    if source.module and program and (departure := _against_module(reference, program, source)):
        return departure
    asks_the_file = source.file and not (source.module and program)
    if not (asks_the_file or recorded):
        return None
    if graph.training or program is None:
        inferring = for_inference(graph)
        program = reference.program(inferring, {name: inputs[name] for name in inferring.inputs})
    if asks_the_file and (departure := _against_file(program, Path(str(source.file)))):
        return _as_overflow(reference, program, departure) or departure
    return against_recording(program, recorded)


def _as_overflow(reference: Reference, program: Case, departure: Parity) -> Parity | None:
    """The source runs in float32, where it may overflow although the reference does not."""
    if departure.verdict != Verdict.FAIL or departure.error is not None:
        return None
    if not (found := reference.first_overflow(program, Precision.FP32)):
        return None
    node, text = found
    departure = replace(departure, first_bad_node=node.name, bad_nodes=[node.name])
    return replace(as_overflow(departure, text), node=described(node, program.graph))


def _against_module(reference: Reference, program: Case, source: Source) -> Parity | None:
    """An export rounds its constants to float32, so a user's module agrees only that far."""
    graph, inputs = program.graph, program.inputs
    module = (reference.exact if source.is_exact else reference.rounding).build(graph, source)
    observed = observe(module, inputs)
    if source.is_exact:
        exact = {kind: dict.fromkeys(group, _EXACT_BOUND) for kind, group in observed.items()}
        program = replace(program, bounds=exact)
    if not (departure := failure("source", compare(program, observed), graph)):
        return None
    overflow = _as_overflow(reference, program, departure)
    return overflow or with_submodule(departure, module, program, reference.values(graph, inputs))


def _against_file(program: Case, path: Path) -> Parity | None:
    """Each output must be confirmed by one engine. `program` infers."""
    troubles, opinions = [], []
    for name, engine in EVALUATORS.items():
        try:
            values = engine(path, program.inputs, list(program.expected[OUTPUT]))
        except Exception as error:
            troubles.append(f"{name}: {summary(error)}")
            continue
        program = disputed(program, values)
        if not program.expected[OUTPUT]:
            return None
        troubles.append(f"{name} differs at {next(iter(program.expected[OUTPUT]))}")
        opinions.append(values)
    if len(opinions) < len(EVALUATORS):
        detail = f"no engine confirms how the file was read ({'; '.join(troubles)})"
        return Parity(verdict=Verdict.INCONCLUSIVE, part="source", detail=detail)
    return failure("source", compare(program, {OUTPUT: opinions[0]}), program.graph)


def disputed(case: Case, outputs: Arrays) -> Case:
    """The case with only the outputs that these values do not confirm."""
    right = case.expected[OUTPUT]
    findings = zip(right, compare(case, {OUTPUT: outputs}), strict=True)
    return replace(case, expected={OUTPUT: {k: right[k] for k, x in findings if not x.passed}})


def against_recording(program: Case, recorded: Arrays) -> Parity | None:
    """Recorded outputs must be those of the case, as far as their own type holds them."""
    bounds, exponents = dict(program.bounds[OUTPUT]), dict(program.exponents[OUTPUT])
    for name, array in recorded.items():
        if array.dtype.name == "float16" and name in exponents:
            bounds[name] = max(bounds[name], _HALF_PRECISION_BOUND)
            exponents[name] = for_narrow_precision(exponents[name])
    expected = {name: program.expected[OUTPUT][name] for name in recorded}
    case = Case(
        program.graph, {}, {OUTPUT: expected}, {OUTPUT: bounds}, program.floors, {OUTPUT: exponents}
    )
    return failure("expect", compare(case, {OUTPUT: recorded}), program.graph)
