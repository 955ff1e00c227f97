"""Cases whose expected outputs come from an ONNX engine, for a file without a canonical graph."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from samegraph.backends.contracts import Source
from samegraph.graph.model import Arrays, Graph
from samegraph.onnx_io.file import (
    OnnxFile,
    has_quantised_operators,
    inputs_of,
    open_onnx,
    topologically_sorted,
)
from samegraph.parity.distance import MIN_BOUND, relative_error
from samegraph.parity.findings import compare, failure, inconclusive
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.onnx_files.evaluators import EVALUATORS
from samegraph.parity.onnx_files.nodes import Constants
from samegraph.parity.onnx_files.splitting import is_random, with_functions_inlined
from samegraph.parity.onnx_files.tracing import REARRANGING, evaluated, trace_file
from samegraph.parity.perturbation import USUAL_SIZE, perturbable, perturbed
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference.exports import with_submodule
from samegraph.parity.reference.noise import bound_for
from samegraph.parity.reference.ranges import ELEMENTWISE, RANGE_FLOOR
from samegraph.parity.reference.source_check import against_recording, unconfirmed
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.parity.scales import element_exponents
from samegraph.results.records import Parity

PLAINLY_WRONG = 0.01
"""The error at which a whole file fails, if no float64 reference gives a tighter bound."""
# Enlarge the perturbation by this factor, so that it flips every decision that rounding could flip.
_EXAGGERATION = 16
# Treat a large fraction of the elements as small by chance (see `scales.py`). The weights are not
# perturbed here, so the noise says little about any one element.
_SMALL_BY_CHANCE = 0.05


def case_from_file(
    graph: Graph, path: Path, inputs: Arrays, seed: int, size: float = USUAL_SIZE
) -> Case:
    """Make a case from an ONNX engine's outputs, with bounds from one run on perturbed inputs."""
    names = list(graph.outputs)
    outputs = evaluated(path, inputs, names)
    changed = perturbed(perturbable(inputs), size, np.random.default_rng([seed, 5]))
    moved = evaluated(path, inputs | changed, names) if changed else outputs
    bounded = _bounded_outputs(path)
    bounds, floors, exponents = {}, {}, {}
    for name, array in outputs.items():
        # A floor is the minimum divisor of a relative error. `ranges.py` says why these need one.
        floor = RANGE_FLOOR if name in bounded else 0
        floors[name] = floor * math.sqrt(array.size)
        noise = relative_error(moved[name], array, floors[name])
        bounds[name] = bound_for(noise if noise < math.inf else 1)
        if array.dtype.kind == "f" and array.size:
            exponents[name] = element_exponents(array, 0, "", floor, _SMALL_BY_CHANCE)
    source = Source(file=str(path))
    return Case(
        graph, inputs, {OUTPUT: outputs}, {OUTPUT: bounds}, floors, {OUTPUT: exponents}, source
    )


def _bounded_outputs(path: Path) -> set[str]:
    """The tensors that hold the results of an operator whose error is absolute."""
    bounded: set[str] = set()
    for node in onnx.load(path, format="protobuf", load_external_data=False).graph.node:
        passes_on = node.op_type in (*REARRANGING, "Concat") and bounded.intersection(node.input)
        if node.op_type in (*ELEMENTWISE, "LogSoftmax") or passes_on:
            bounded.update(node.output)
    return bounded


def add_whole_file(
    reference: Reference,
    graph: Graph,
    inputs: Arrays,
    source: Source,
    recorded: Arrays,
    data: ReferenceData,
) -> Parity:
    """Store the case of the whole file, and return the verdict that holds if no node is checked.

    That is a failure if the file clearly differs from its module or from the user's `recorded`
    outputs, and normally "skipped". An output that is random, or that rounding changes too much,
    gets an infinite bound. Raises `Unsupported` if no engine runs the file.
    """
    path = Path(str(source.file))
    file = with_functions_inlined(open_onnx(path))
    case = case_from_file(graph, path, inputs, reference.seed, _EXAGGERATION * USUAL_SIZE)
    # Rounding to integers makes two engines differ by more than any noise that is measured here.
    is_quantised = has_quantised_operators(file.model)
    random = _random_tensors(file)
    stable = {
        name: array
        for name, array in case.expected[OUTPUT].items()
        if not (is_quantised or name in random) and case.bounds[OUTPUT][name] <= PLAINLY_WRONG
    }
    bounds = {name: PLAINLY_WRONG if name in stable else math.inf for name in case.bounds[OUTPUT]}
    case = replace(case, bounds={OUTPUT: bounds})
    comparable = replace(case, expected={OUTPUT: stable})
    if (
        source.module
        and stable
        and (mismatch := _against_module(reference, comparable, source, path))
    ):
        return mismatch
    if mismatch := against_recording(case, recorded):
        return mismatch
    # An unstable output may well match its recording, but a difference proves nothing.
    all_bounded = replace(case, bounds={OUTPUT: dict.fromkeys(bounds, PLAINLY_WRONG)})
    if mismatch := against_recording(all_bounded, recorded):
        return inconclusive(f"{mismatch.detail}, but that output is random or very sensitive")
    data.add("whole", case)
    reason = f"there is no reference: {graph.unsupported_reason}"
    if not stable:
        return Parity(detail=reason)
    # `checks/in_parts.py` completes this sentence with each backend's distance.
    return Parity(detail=f"{reason}. Its outputs differ from those of {next(iter(EVALUATORS))}")


def _random_tensors(file: OnnxFile) -> set[str]:
    """The tensors that depend on random numbers."""
    constants = Constants(file.model, file.path, set())
    random: set[str] = set()
    for node in topologically_sorted(file.model.graph):
        # A Dropout's third input switches it on. One that is not stored may do so.
        switches = [x for x in node.input[2:] if x] if node.op_type == "Dropout" else []
        is_dropping = any(constants.of(node).get(name, True) for name in switches)
        if is_dropping or is_random(node) or random.intersection(inputs_of(node)):
            random.update(node.output)
    return random


def _against_module(reference: Reference, case: Case, source: Source, path: Path) -> Parity | None:
    module = reference.float32_builder.build(case.graph, source)
    outputs, again = (outputs_of(module, case.inputs) for _ in range(2))
    if any(
        relative_error(again[name], outputs[name]) > MIN_BOUND for name in case.expected[OUTPUT]
    ):
        return None  # the module is random, so it cannot be compared
    mismatch = failure("source", compare(case, {OUTPUT: outputs}), case.graph)
    if mismatch is None:
        return None
    # Try the other engines before blaming the export, since the first engine may be at fault.
    names = list(case.expected[OUTPUT])
    for engine in list(EVALUATORS.values())[1:]:
        with suppress(Exception):
            second = replace(case, expected={OUTPUT: engine(path, case.inputs, names)})
            if not unconfirmed(second, outputs).expected[OUTPUT]:
                return None
    return with_submodule(mismatch, module, case, trace_file(path, case.inputs).values)
