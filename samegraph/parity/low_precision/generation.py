"""Generates all the reference data for a quantised or half-precision file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.backends.contracts import Source
from samegraph.enums import Precision, Verdict
from samegraph.graph.model import Arrays, Graph
from samegraph.onnx_io.file import node_name
from samegraph.parity.distance import relative_error
from samegraph.parity.findings import at_node, inconclusive
from samegraph.parity.low_precision.cases import (
    FileCases,
    allowing_quantised_inputs,
    float_precision,
    for_backends,
    with_float_bounds,
    with_rounding_offset,
)
from samegraph.parity.low_precision.tensors import FileTensors, widened_inputs
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.onnx_files.nodes import describe_onnx_node
from samegraph.parity.overflow import overflow_text
from samegraph.parity.reference.evaluation import Reference, is_comparable
from samegraph.parity.reference.noise import bound_for
from samegraph.parity.reference.source_check import against_recording
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.results.records import Parity

# The smallest magnitude that rounds to infinity in float16, and the least of an attention mask.
_HALF_OVERFLOW, _MASK = 65520, 6e4
# Shifts of every rounding, in steps. They flip some of the roundings, as another engine would.
_OFFSETS = (-0.15, -0.05, 0.05, 0.15)
# Rounding all values down and then up covers an output too small to show a flip otherwise.
_EXTREME_OFFSETS = (-0.5, 0.5)


def generate_file_cases(
    reference: Reference,
    graph: Graph,
    inputs: Arrays,
    source: Source,
    recorded: Arrays,
    data: ReferenceData,
) -> Parity | None:
    """Store the cases in `data`. Returns a verdict if the file itself is at fault.

    `recorded` holds the outputs that the user gave with `--expect`, if any.
    """
    path = Path(str(source.file))
    tensors = FileTensors(reference, path, inputs)
    if overflow := first_overflow(tensors):
        return overflow
    program = _program_case(reference, graph, widened_inputs(inputs), tensors)
    if not is_comparable(program):
        return inconclusive("the reference's own results are not finite on these inputs")
    if mismatch := against_recording(program, recorded):
        return mismatch
    cases = FileCases(reference, tensors, data)
    data.add("program", for_backends(program, path, inputs, cases.groups.operators))
    cases.add_all()
    return None


def first_overflow(tensors: FileTensors) -> Parity | None:
    """The failure at the first node whose float16 result is out of range, if there is one.

    An engine that computes in float32 would hide it, and one that has float16 kernels would not.
    """
    for node in tensors.nodes:
        for name in node.output:
            if name not in tensors.values or tensors.dtype(name) != "float16":
                continue
            # What is infinite in float32 too is no overflow of float16.
            values = tensors.values[name][np.isfinite(tensors.values[name])]
            is_too_low = values.min(initial=0) <= -_HALF_OVERFLOW
            # A mask may become minus infinity, and still works.
            if is_too_low and any(tensors.smallest(x) <= -_MASK for x in node.input if x):
                is_too_low = False
            if is_too_low or values.max(initial=0) >= _HALF_OVERFLOW:
                text = overflow_text(name, values, Precision.FP16)
                detail = f"node {node_name(node)} cannot run in float16: {text}"
                parity = Parity(
                    verdict=Verdict.FAIL, part="range", direction="forward", detail=detail
                )
                description = describe_onnx_node(node, tensors.file.model.graph, tensors.types())
                return at_node(parity, node_name(node), description, "overflow")
    return None


def _program_case(reference: Reference, graph: Graph, inputs: Arrays, tensors: FileTensors) -> Case:
    """The case of the whole file. If it rounds to integers, its bounds catch only gross faults."""
    case = with_float_bounds(reference, reference.exact_case(graph, inputs), float_precision(graph))
    case = allowing_quantised_inputs(reference, case, tensors)
    if not graph.nodes_of("Round"):
        return case

    def errors_of(shifted: Graph) -> dict[str, float]:
        outputs = outputs_of(reference.float32_builder.build(shifted), inputs)
        return {name: relative_error(x, case.expected[OUTPUT][name]) for name, x in outputs.items()}

    bounds = allowing_flipped_roundings(case.bounds[OUTPUT], graph, errors_of)
    return replace(case, bounds={OUTPUT: bounds}, exponents={OUTPUT: {}})


def allowing_flipped_roundings(
    bounds: dict[str, float], graph: Graph, errors_of: Callable[[Graph], dict[str, float]]
) -> dict[str, float]:
    """Widen the outputs' bounds by their errors when the graph rounds some values the other way."""
    bounds = dict(bounds)
    for offset in (*_OFFSETS, *_EXTREME_OFFSETS):
        for name, error in errors_of(with_rounding_offset(graph, offset)).items():
            bounds[name] = max(bounds[name], bound_for(error) if offset in _OFFSETS else error)
    return bounds
