"""Compares a model with a file of another precision, allowing for what that precision must cost.

The *parent* is whichever of the two has the higher precision, and the *copy* is the other. Both are
evaluated by their exact meaning, so no engine can hide an overflow by computing in float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from samegraph.backends.contracts import Source
from samegraph.config.precisions import HALF_TYPES, roundoff
from samegraph.enums import Precision, Verdict
from samegraph.errors import Unsupported
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.onnx_io.file import PRECISION_ORDER, node_name, open_onnx, stored_precision
from samegraph.parity.findings import Finding, at_node, compare, describe_node, inconclusive, margin
from samegraph.parity.low_precision.cases import with_float_bounds
from samegraph.parity.low_precision.generation import first_overflow
from samegraph.parity.low_precision.layers import Layers, copy_inputs, unmasked_norm
from samegraph.parity.low_precision.tensors import FileTensors, read_at, widened_inputs
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.onnx_files.nodes import describe_onnx_node
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference.source_check import reference_error
from samegraph.results.records import Parity

# A layer may add this multiple of the error of rounding its inputs and weights.
_NOISE_MULTIPLE = 3
# The least bound of a layer in half precision, in roundings.
_LEAST_ROUNDINGS = 8
# A layer with this relative error is ruined, however coarse its quantisation is.
_RUINED = 0.5
# Converters to float16 move values into this range.
_HALF_RANGE = 1e-7, 1e4


def across_precisions(
    reference: Reference,
    graph: Graph,
    source: Source,
    other: Path,
    renamed: dict[str, str],
    batches: Sequence[Arrays],
) -> Parity | None:
    """The verdict on the `other` file, or None if it has the precision of the model's file.

    `renamed` maps the model's inputs to the other file's.
    """
    paths = [Path(str(source.file)), other]
    own, theirs = (open_onnx(path) for path in paths)
    precisions = [stored_precision(own), stored_precision(theirs)]
    if precisions[0] == precisions[1] or "fp64" in precisions:
        return None
    outputs = [value.name for value in theirs.model.graph.output]
    if set(graph.outputs) <= set(outputs):
        outputs = list(graph.outputs)
    elif len(outputs) != len(graph.outputs):
        return None
    names = renamed | dict(zip(graph.outputs, outputs, strict=True))
    precision = str(max(precisions, key=PRECISION_ORDER.index))
    try:
        if graph.unsupported_reason:
            raise Unsupported(graph.unsupported_reason)
        if precision == precisions[1]:
            comparison = _Comparison(reference, graph, other, names, precision)
        else:
            batches = copy_inputs(other, names, batches)
            inverse = {new: old for old, new in names.items()}
            comparison = _Comparison(
                reference, read_at(theirs, batches[0]), paths[0], inverse, precision
            )
        if source.module:
            program = reference.program(graph, batches[0], source)
            if mismatch := reference_error(reference, graph, batches[0], source, {}, program):
                return mismatch
        return comparison.verdict(batches)
    except Unsupported as error:
        return inconclusive(f"the precisions differ, and there is no reference: {error}")


@dataclass
class _Comparison:
    reference: Reference
    parent: Graph
    path: Path
    """The copy's file."""
    names: dict[str, str]
    """Maps the parent's inputs and outputs to the copy's."""
    precision: str
    """The copy's."""

    def verdict(self, batches: Sequence[Arrays]) -> Parity:
        for_copy = copy_inputs(self.path, self.names, batches)
        copy = FileTensors(self.reference, self.path, for_copy[0])
        if reshaped := self._reshaped_output(copy):
            return reshaped
        layers = Layers(self.reference, self.parent, copy, self.names)
        is_half = self.precision in HALF_TYPES
        of_layers, of_outputs = [], []
        for number, batch in enumerate(batches):
            if number:
                copy.evaluate(for_copy[number])
            if overflow := first_overflow(copy):
                return replace(overflow, part="against")
            if layers.are_matched:
                of_layers += self._layer_findings(layers, batch)
            if is_half:
                of_outputs += self._output_findings(copy, batch)
        if failed := next((x for x in of_layers + of_outputs if not x.passed), None):
            return self._failure(failed, layers.graph)
        if is_half and (changed := self._changed_weight(copy)):
            return changed
        if not is_half and not (of_layers and set(self.parent.outputs) <= set(layers.nodes)):
            return inconclusive(
                "the two name their layers differently, and quantisation changes the outputs too"
                " much to judge by them; `compare` reports by how much"
            )
        found = {"nodes": of_layers, "program": of_outputs}
        return Parity(verdict=Verdict.PASS, margins={k: margin(x) for k, x in found.items() if x})

    def _reshaped_output(self, copy: FileTensors) -> Parity | None:
        """The failure of an output that has another shape in the copy, if there is one."""
        for name in self.parent.outputs:
            shapes = copy.values[self.names[name]].shape, self.parent.types[name].shape
            if shapes[0] != shapes[1]:
                new, old = map(format_shape, shapes)
                detail = f"the {self.precision} file gives {name} the shape {new}, and not {old}"
                return Parity(
                    verdict=Verdict.FAIL,
                    part="against",
                    direction="forward",
                    detail=detail,
                    cause="structure",
                )
        return None

    def _layer_findings(self, layers: Layers, batch: Arrays) -> list[Finding]:
        """Compare the error that each layer adds with that of rounding its inputs and weights."""
        build, graph = self.reference.float32_builder.build, layers.graph
        in_copy, in_parent = layers.in_copy(), layers.in_parent(batch)
        inputs = layers.inputs(batch, in_copy)
        weights = {k: self._rounded(x, is_weight=True) for k, x in graph.weights.items()}
        rounded = {k: self._rounded(x, is_weight=False) for k, x in inputs.items()}
        noisy = outputs_of(build(replace(graph, weights=weights)), rounded)
        least = _LEAST_ROUNDINGS * roundoff(
            self.precision if self.precision in HALF_TYPES else "fp16"
        )
        findings = []
        for name, output in outputs_of(build(graph), inputs).items():
            expected, own = output.astype(np.float32, copy=False), in_parent[name]
            size = max(unmasked_norm(expected, own), unmasked_norm(own, own))
            if not 0 < size < math.inf:
                continue
            with np.errstate(all="ignore"):
                results = (in_copy[name], noisy[name], layers.requantised(name, expected))
                error, *noises = (unmasked_norm(x - expected, own) / size for x in results)
            allowed = min(max(least, _NOISE_MULTIPLE * noises[0] + noises[1]), _RUINED)
            findings.append(
                Finding(layers.nodes[name], "forward", f"its output {name}", error, allowed)
            )
        return findings

    def _rounded(self, values: Array, is_weight: bool) -> Array:
        """Round to the copy's precision, as coarsely as a quantiser would: with a single scale."""
        if values.dtype.kind != "f" or values.size < 2:
            return values
        if self.precision in HALF_TYPES:
            with np.errstate(over="ignore"):
                half = values.astype(HALF_TYPES[self.precision]).astype(values.dtype)
            return np.where(np.isfinite(half), half, values)
        # Activations have at least 8 bits, and `reduce_range` leaves 8-bit weights only 7.
        bits = int(self.precision.removeprefix("int")) if is_weight and values.ndim > 1 else 8
        step = np.abs(values).max() / (2 ** (min(bits, 7) - 1) - 1)
        return np.asarray(np.rint(values / step) * step) if 0 < step < math.inf else values

    def _output_findings(self, copy: FileTensors, batch: Arrays) -> list[Finding]:
        exact = self.reference.exact_case(self.parent, widened_inputs(batch))
        case = with_float_bounds(self.reference, exact, Precision(self.precision))
        return compare(
            case, {OUTPUT: {name: copy.values[self.names[name]] for name in case.graph.outputs}}
        )

    def _changed_weight(self, copy: FileTensors) -> Parity | None:
        """Find a weight that is no rounding of the parent's, in a row that no sample may reach."""
        for name in self.parent.parameters:
            old, stored = self.parent.weights[name], copy.initializers.get(name)
            if stored is None or name not in copy.consumers or tuple(stored.dims) != old.shape:
                continue
            smallest, largest = _HALF_RANGE
            gaps = np.abs(copy.parameter(name) - old)
            is_changed = gaps > 2 * roundoff(self.precision) * np.abs(old) + 2 * smallest
            if count := np.count_nonzero(is_changed & (np.abs(old) < largest)):
                node = copy.consumers[name][0]
                detail = (
                    f"the {self.precision} file differs at node {node_name(node)}: {count:,} of the"
                    f" values of {name} differ by more than rounding"
                )
                parity = Parity(
                    verdict=Verdict.FAIL, part="against", direction="forward", detail=detail
                )
                description = describe_onnx_node(node, copy.file.model.graph, copy.types())
                return at_node(parity, node_name(node), description, "weights")
        return None

    def _failure(self, finding: Finding, graph: Graph) -> Parity:
        subject = f"the {self.precision} file differs by more than its precision explains"
        if finding.node is None:
            return finding.as_failure("against", f"{subject}: {finding}; the node is not known")
        name = finding.node.name
        parity = finding.as_failure("against", f"{subject}, at node {name}: {finding}")
        # For a quantised layer without weights, what can differ is its scale or zero point.
        is_structure = self.precision in HALF_TYPES and graph.weights.keys().isdisjoint(
            finding.node.inputs
        )
        cause = "structure" if is_structure else "weights"
        return at_node(parity, name, describe_node(finding.node, graph), cause)
