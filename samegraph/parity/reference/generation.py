"""Generates all the reference data for one model in one mode.

The data is a set of *cases*: each a graph, its inputs, the expected results and their error bounds.
A *source* is the PyTorch module or ONNX file that the graph came from. The reference is
*insensitive* if comparing a backend with it would not reveal a fault.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from samegraph.backends.contracts import Source
from samegraph.errors import summary
from samegraph.graph.model import Arrays, Graph
from samegraph.parity.distance import relative_error
from samegraph.parity.findings import inconclusive
from samegraph.parity.observation import outputs_of
from samegraph.parity.reference import sensitivity
from samegraph.parity.reference.evaluation import Reference, has_gradients, is_comparable
from samegraph.parity.reference.groups import FileGroups, GraphGroups, Groups
from samegraph.parity.reference.source_check import reference_error
from samegraph.parity.reference_data import Case, ReferenceData, is_light
from samegraph.parity.scatters import undefined_scatters
from samegraph.plugins import load_plugin
from samegraph.results.records import Parity

# The largest relative difference between a module's float32 and float64 outputs at which it can
# still be its own reference.
_SAME_DRAWS = 1e-3
_NOT_FINITE = "the reference's own results are not finite on these inputs"


def generate_reference_data(
    reference: Reference,
    graph: Graph,
    batches: Sequence[Arrays],
    other: Arrays,
    source: Source,
    recorded: Arrays,
    data: ReferenceData,
) -> Parity | None:
    """Store the cases in `data`. Returns a verdict if the reference is wrong or insensitive.

    No backend can then pass. `graph` is in the mode to check, without dropout. `batches` has one
    batch for each replica, and the `other` batch shows whether the outputs depend on the inputs.
    `recorded` holds the outputs that the user gave with `--expect`, if any.
    """
    inputs = batches[0]
    if undefined := undefined_scatters(graph, partial(reference.values, graph, inputs)):
        data.update_notes(undefined_nodes=undefined)
    # Without parameters the program has nothing to train, so store only the cases of single nodes.
    # Those still check the gradients of each node's inputs.
    if graph.training and not graph.parameters:
        if mismatch := reference_error(reference, graph, inputs, source, recorded, None):
            return mismatch
        reference.add_nodes(data, graph, inputs)
        return None
    add_programs = partial(_add_programs, reference, graph, batches, other, source, recorded, data)
    if graph.unsupported_reason:
        return add_programs()
    # A module's own code may not be safe to run beside another thread.
    if source.module or not is_light(graph) or reference.float32_builder.target.threads < 2:
        verdict = add_programs()
        if data.paths("program"):
            reference.add_nodes(data, graph, inputs)
        return verdict
    with load_plugin("converters.pytorch.plain").in_two_threads(), ThreadPoolExecutor(1) as pool:
        nodes = pool.submit(reference.add_nodes, data, graph, inputs)
        verdict = add_programs()
    if data.paths("program"):
        nodes.result()
    else:
        data.discard("nodes")
    return verdict


def _add_programs(
    reference: Reference,
    graph: Graph,
    batches: Sequence[Arrays],
    other: Arrays,
    source: Source,
    recorded: Arrays,
    data: ReferenceData,
) -> Parity | None:
    """Store the cases of the connected graph, unless the reference is wrong or not finite."""
    inputs = batches[0]
    if graph.unsupported_reason and (reason := _why_no_reference(reference, graph, inputs, source)):
        return Parity(detail=f"there is no reference: {graph.unsupported_reason}, and {reason}")
    program = reference.program(reference.conditioned(graph, batches), inputs, source)
    if not is_comparable(program):
        return inconclusive(_NOT_FINITE)
    if mismatch := reference_error(reference, graph, inputs, source, recorded, program):
        return mismatch
    reference.add_program(data, "program", program)
    insensitive = None
    if graph.training and not has_gradients(program):
        insensitive = inconclusive("every gradient is zero")
    elif graph.unsupported_reason:
        if sensitivity.is_noisy(program):
            insensitive = inconclusive("the module's own rounding error is too large to check it")
    elif mismatch := _add_sensitive_cases(reference, program, other, source, data):
        return mismatch
    # Each further replica needs only the whole program's case, on its own batch.
    for rank, batch in enumerate(batches[1:], start=1):
        own = data.of_replica(rank)
        case = reference.program(program.graph, batch, source)
        if is_comparable(case):
            reference.add_program(own, "program", case)
        own.finish(None if is_comparable(case) else inconclusive(_NOT_FINITE))
    return insensitive


def _why_no_reference(
    reference: Reference, graph: Graph, inputs: Arrays, source: Source
) -> str | None:
    """Say why a module without a canonical graph cannot be its own float64 reference, or None."""
    try:
        exact = outputs_of(reference.float64_builder.build(graph, source), inputs)
    except RuntimeError as error:
        return f"it does not run in float64 ({summary(error)})"
    rounded = outputs_of(reference.float32_builder.build(graph, source), inputs)
    if any(relative_error(rounded[name], x) > _SAME_DRAWS for name, x in exact.items()):
        return "its results in float64 are unlike those in float32"
    return None


def _add_sensitive_cases(
    reference: Reference, program: Case, other: Arrays, source: Source, data: ReferenceData
) -> Parity | None:
    """Add rescaled inputs or segments, if the program's own results would not show a fault.

    Returns a failure if the graph differs from its source on the rescaled inputs.
    """
    has_signal = sensitivity.has_signal(reference, program, other)
    is_noisy = sensitivity.is_noisy(program)
    if has_signal and not is_noisy:
        return None
    if not is_noisy and (case := sensitivity.rescaled(reference, program, other)):
        reference.add_program(data, "rescaled", case)
        return reference_error(reference, program.graph, case.inputs, source, {}, case)
    groups = groups_of(reference, program, data.folder, from_file=not program.graph.training)
    for segment in sensitivity.segments(reference, groups, groups.names):
        reference.add_program(data, "segments", segment)
    return None


def groups_of(reference: Reference, case: Case, folder: Path, from_file: bool) -> Groups:
    """Return an extractor of node groups, which takes them from the case's graph by default.

    With `from_file`, it takes them from the case's ONNX file instead, if the case has one.
    """
    if from_file and case.source and case.source.file:
        return FileGroups(Path(case.source.file), case.inputs, folder)
    return GraphGroups(case.graph, reference.values(case.graph, case.inputs), reference.seed)
