"""Checks the reference (the graph in float64) against the module or ONNX file it came from.

Otherwise all backends could agree on a graph that was read or exported wrongly.
"""

from dataclasses import replace
from pathlib import Path

from samegraph.backends.contracts import Source
from samegraph.enums import Precision, Verdict
from samegraph.errors import summary
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.modes import for_inference
from samegraph.parity.findings import at_node, compare, describe_node, failure
from samegraph.parity.observation import OUTPUT, observe
from samegraph.parity.onnx_files.evaluators import EVALUATORS
from samegraph.parity.overflow import as_overflow
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference.exports import with_submodule
from samegraph.parity.reference_data import Case
from samegraph.parity.scales import for_narrow_precision
from samegraph.results.records import Parity

# The bound for a module whose export rounded no constant, when both run in float64.
_EXACT_BOUND = 1e-9
# The minimum bound for outputs that were recorded in float16: four float16 roundings.
_HALF_PRECISION_BOUND = 2.0**-9


def reference_error(
    reference: Reference,
    graph: Graph,
    inputs: Arrays,
    source: Source,
    recorded: Arrays,
    program: Case | None,
) -> Parity | None:
    """Return a verdict if the graph differs from its module, its file or the `recorded` outputs.

    A module is compared in the graph's own mode. A file and the `recorded` outputs (from
    `--expect`) are compared in inference. `program` is the whole graph's case (its inputs, expected
    results and bounds), or None for a training graph without parameters.
    """
    if graph.unsupported_reason:  # the module itself is the reference
        return None
    if source.module and program and (mismatch := _against_module(reference, program, source)):
        return mismatch
    # Check the file only if there was no module to check, since the file is that module's export.
    checks_file = source.file and not (source.module and program)
    if not (checks_file or recorded):
        return None
    if graph.training or program is None:
        inferring = for_inference(graph)
        program = reference.program(inferring, {name: inputs[name] for name in inferring.inputs})
    if checks_file and (mismatch := _against_file(program, Path(str(source.file)))):
        return _as_overflow(reference, program, mismatch) or mismatch
    return against_recording(program, recorded)


def _as_overflow(reference: Reference, program: Case, mismatch: Parity) -> Parity | None:
    """Attribute a NaN or an infinity to the node that overflows float32, if there is one.

    The source runs in float32, where it may overflow although the reference does not.
    """
    # A failure's `error` is None if the error was not finite.
    if mismatch.verdict != Verdict.FAIL or mismatch.error is not None:
        return None
    if not (found := reference.first_overflow(program, Precision.FP32)):
        return None
    node, text = found
    mismatch = at_node(mismatch, node.name, describe_node(node, program.graph), cause="overflow")
    return as_overflow(mismatch, text)


def _against_module(reference: Reference, program: Case, source: Source) -> Parity | None:
    """Compare the reference with the PyTorch module.

    If the export rounded no constant (`source.is_exact`), the two are compared in float64.
    Otherwise the case keeps its float32 bounds, since the export's constants are float32.
    """
    graph, inputs = program.graph, program.inputs
    module = (reference.float64_builder if source.is_exact else reference.float32_builder).build(
        graph, source
    )
    observed = observe(module, inputs)
    if source.is_exact:
        exact = {kind: dict.fromkeys(group, _EXACT_BOUND) for kind, group in observed.items()}
        program = replace(program, bounds=exact)
    if not (mismatch := failure("source", compare(program, observed), graph)):
        return None
    overflow = _as_overflow(reference, program, mismatch)
    return overflow or with_submodule(mismatch, module, program, reference.values(graph, inputs))


def _against_file(program: Case, path: Path) -> Parity | None:
    """Compare an inference case with the file. At least one engine must confirm each output."""
    errors, results = [], []
    for name, engine in EVALUATORS.items():
        try:
            values = engine(path, program.inputs, list(program.expected[OUTPUT]))
        except Exception as error:
            errors.append(f"{name}: {summary(error)}")
            continue
        program = unconfirmed(program, values)
        if not program.expected[OUTPUT]:
            return None
        errors.append(f"{name} differs at {next(iter(program.expected[OUTPUT]))}")
        results.append(values)
    # Fail only if every engine ran and disagreed, since one engine alone may have a bug.
    if len(results) < len(EVALUATORS):
        detail = f"no engine confirms how the file was read ({'; '.join(errors)})"
        return Parity(verdict=Verdict.INCONCLUSIVE, part="source", detail=detail)
    return failure("source", compare(program, {OUTPUT: results[0]}), program.graph)


def unconfirmed(case: Case, outputs: Arrays) -> Case:
    """Copy the case, keeping only the expected outputs that `outputs` misses by over the bound."""
    right = case.expected[OUTPUT]
    findings = zip(right, compare(case, {OUTPUT: outputs}), strict=True)
    return replace(case, expected={OUTPUT: {k: right[k] for k, x in findings if not x.passed}})


def against_recording(program: Case, recorded: Arrays) -> Parity | None:
    """Compare the user's recorded outputs with the case's, with wider bounds for float16 ones."""
    bounds, exponents = dict(program.bounds[OUTPUT]), dict(program.exponents[OUTPUT])
    for name, array in recorded.items():
        if array.dtype.name == "float16" and name in exponents:
            bounds[name] = max(bounds[name], _HALF_PRECISION_BOUND)
            exponents[name] = for_narrow_precision(exponents[name])
    expected = {name: program.expected[OUTPUT][name] for name in recorded}
    case = replace(program, expected={OUTPUT: expected})
    case = replace(case, bounds={OUTPUT: bounds}, exponents={OUTPUT: exponents})
    return failure("expect", compare(case, {OUTPUT: recorded}), program.graph)
