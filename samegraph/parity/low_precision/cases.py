"""Computes the correct outputs, and their bounds, for groups of a low-precision file's nodes.

A *step* is the distance between two neighbouring quantised values, which is the tensor's scale.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from samegraph.backends.contracts import Source
from samegraph.enums import Precision
from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.graph.passes.modes import pruned
from samegraph.graph.shapes import PRODUCTS
from samegraph.onnx_io.file import node_name, open_onnx
from samegraph.onnx_io.stored_types import INTEGER_RANGES
from samegraph.parity.distance import MIN_BOUND, UNDERFLOW, relative_error
from samegraph.parity.low_precision.extraction import Extract, extracted
from samegraph.parity.low_precision.groups import (
    DYNAMIC_QUANTISERS,
    Nodes,
    RoundingGroups,
    may_quantise_input,
    quantises_output,
)
from samegraph.parity.low_precision.tensors import (
    DEQUANTIZE,
    QUANTIZE,
    FileNodes,
    FileTensors,
    read_at,
    widened_inputs,
)
from samegraph.parity.observation import OUTPUT, Observation, outputs_of
from samegraph.parity.reference.evaluation import Reference, is_comparable
from samegraph.parity.reference.noise import bound_for, with_program_bounds
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.parity.scales import for_narrow_precision

# A value within this many steps of a tie may be rounded either way.
_NEAR_A_TIE = 0.05
# The least bound after a kernel that may quantise its input, and if recurrent also its state.
LEAST_IF_QUANTISED = 0.02


def float_precision(graph: Graph) -> Precision:
    """The narrowest float type among a graph's tensors in the file."""
    dtypes = set(graph.stored_dtypes.values())
    if "bfloat16" in dtypes:
        return Precision.BF16
    return Precision.FP16 if "float16" in dtypes else Precision.FP32


def with_rounding_offset(graph: Graph, offset: float) -> Graph:
    """Add this many steps to each value before it is rounded to an integer."""
    nodes = (
        replace(x, attributes={"offset": offset}) if x.op == "Round" else x for x in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def with_float_bounds(reference: Reference, case: Case, precision: Precision) -> Case:
    """Set the bounds that rounding to this float precision calls for."""
    case = with_program_bounds(reference.float32_builder, case, reference.device, precision)
    if precision == Precision.FP32:
        return case
    exponents = {name: for_narrow_precision(x) for name, x in case.exponents[OUTPUT].items()}
    return replace(case, exponents={OUTPUT: exponents})


def with_quantised_inputs(graph: Graph, file: FileNodes) -> Graph | None:
    """Round the float input of each product that an engine may round to int8. None if none may."""
    names = {node_name(node) for node in file.nodes if may_quantise_input(node, file)}

    def rule_for(node: Node) -> Callable[..., Tensor] | None:
        is_affected = node.name in names and node.op in PRODUCTS and not node.extra_outputs
        return partial(_on_quantised_rows, node.op) if is_affected else None

    if names.isdisjoint(node.name for node in graph.nodes):
        return None
    return with_nodes_replaced(graph, rule_for)


def allowing_quantised_inputs(reference: Reference, case: Case, tensors: FileTensors) -> Case:
    """Widen the bounds by the effect of the products that may round their float input to int8."""
    if (rounding := with_quantised_inputs(case.graph, tensors)) is None:
        return case
    program = reference.float32_builder.build(rounding)
    bounds = dict(case.bounds[OUTPUT])
    for name, moved in outputs_of(program, case.inputs).items():
        noise = relative_error(moved, case.expected[OUTPUT][name])
        bounds[name] = bound_for(noise, max(bounds[name], LEAST_IF_QUANTISED))
    return replace(case, bounds={OUTPUT: bounds}, exponents={OUTPUT: {}})


def _on_quantised_rows(op: str, x: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
    """Round each row of the input to int8 first, which is the coarsest that engines do."""
    step = (x.apply("Abs").reduce("ReduceMax", [-1]) / 127).apply("Max", UNDERFLOW)
    return ((x / step).apply("Round", offset=0.0) * step).apply(op, *others, **attributes)


def for_backends(case: Case, path: Path, inputs: Arrays, nodes: Nodes) -> Case:
    """The case as it is stored: a backend needs only the file, its inputs and the output names."""
    graph = case.graph
    types = {name: graph.types[name] for name in (*graph.inputs, *graph.outputs)}
    bare = Graph((), types, graph.inputs, graph.outputs, unsupported_reason="it is part of a file")
    expected = {}
    for name, array in case.expected[OUTPUT].items():
        dtype = graph.stored_dtypes.get(name, "")
        if dtype in INTEGER_RANGES:
            array = array.astype(dtype)
        expected[name] = _as_float32(array)
    names = list(map(node_name, nodes))
    source = Source(file=str(path))
    return replace(
        case, graph=bare, inputs=inputs, expected={OUTPUT: expected}, source=source, nodes=names
    )


def _as_float32(array: Array) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype.kind == "f" else array


class FileCases:
    """Cuts groups of nodes from one file, and stores their cases in `data`."""

    def __init__(self, reference: Reference, tensors: FileTensors, data: ReferenceData) -> None:
        self._reference, self._tensors, self._data = reference, tensors, data
        self.groups = RoundingGroups(tensors)
        self._is_quantised = not INTEGER_RANGES.keys().isdisjoint(
            tensors.graph.stored_dtypes.values()
        )
        self._written = 0
        data.folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def of_case(cls, reference: Reference, case: Case, data: ReferenceData) -> "FileCases":
        """The cases of the groups within a stored case."""
        assert case.source is not None
        return cls(
            reference, FileTensors(reference, Path(str(case.source.file)), case.inputs), data
        )

    def add_all(self) -> None:
        """Store the cases of every conversion, operator and group that an engine may fuse."""
        for node in self.groups.conversions:
            self.add("conversions", [node])
        for node in self.groups.lone_operators():
            self.add("nodes", [node])
        for group in self.groups.fusible():
            self.add("fusions", group)

    def add_group(self, names: list[str]) -> Path | None:
        """Store the case of the operators with these names. None if they have a rounding inside."""
        operators = [node for node in self.groups.operators if node_name(node) in names]
        if not self.groups.has_no_rounding(operators):
            return None
        return self.add("group", operators)

    def add(self, part: str, checked: Nodes) -> Path | None:
        """Store the case of these operators, or of one conversion. None if they make no case."""
        is_conversion = checked[0].op_type in (QUANTIZE, DEQUANTIZE)
        nodes = checked if is_conversion else self.groups.with_conversions(checked)
        try:
            extract = extracted(self._tensors, self.groups, nodes)
        except KeyError:  # it reads a sequence of tensors, which cannot be fed
            return None
        self._written += 1
        path = self._data.folder / f"group-{self._written}.onnx"
        onnx.save(extract.model, path, format="protobuf")
        graph = read_at(open_onnx(path), extract.inputs, self._is_quantised)
        case = self._case(graph, extract, nodes)
        if not is_comparable(case):
            return None
        return self._data.add(part, for_backends(case, path, extract.inputs, checked))

    def _case(self, graph: Graph, extract: Extract, nodes: Nodes) -> Case:
        inputs = widened_inputs(extract.inputs)
        exact = self._reference.exact_case(graph, inputs)
        steps = {}
        for output, name in extract.outputs.items():
            if (step := self._step_of(name, nodes)) is not None:
                steps[output] = step
        # Integers must be equal, unless they come from floats that the group itself computes.
        is_exact = len(nodes) == 1 or nodes[-1].op_type.endswith("Integer")
        inexact = [
            name
            for name in graph.outputs
            if name not in steps and graph.stored_dtypes.get(name) not in INTEGER_RANGES
            if graph.types[name].is_float or not is_exact
        ]
        case = replace(exact, bounds={OUTPUT: {}})
        if inexact:
            case = self._with_bounds(exact, inexact)
        bounds = dict.fromkeys(graph.outputs, MIN_BOUND) | case.bounds[OUTPUT]
        rounding = self._rounding(graph, inputs, steps) if steps else {}
        return replace(
            case, graph=graph, expected=exact.expected, bounds={OUTPUT: bounds}, rounding=rounding
        )

    def _step_of(self, name: str, nodes: Nodes) -> Array | None:
        """The step of an output that is the result of a rounding within these nodes, or None."""
        producers = {output: node for node in nodes for output in node.output}
        node = producers[name]
        if node.op_type == DEQUANTIZE and node.input[0] in producers:
            return self._tensors.parameter(node.input[1]).reshape(())
        is_integer = self._tensors.graph.stored_dtypes.get(name) in INTEGER_RANGES
        if is_integer and (quantises_output(node) or node.op_type in DYNAMIC_QUANTISERS):
            return np.ones((), np.float32)
        return None

    def _rounding(self, graph: Graph, inputs: Arrays, steps: Arrays) -> Observation:
        rounding = {"step": steps}
        for end, offset in (("lowest", -_NEAR_A_TIE), ("highest", _NEAR_A_TIE)):
            program = self._reference.float64_builder.build(with_rounding_offset(graph, offset))
            outputs = outputs_of(program, inputs)
            rounding[end] = {name: _as_float32(outputs[name]) for name in steps}
        return rounding

    def _with_bounds(self, exact: Case, names: list[str]) -> Case:
        """The case of only these outputs, with their bounds."""
        graph = pruned(replace(exact.graph, outputs=tuple(names)))
        expected = {name: exact.expected[OUTPUT][name] for name in names}
        case = replace(exact, graph=graph, expected={OUTPUT: expected})
        case = with_float_bounds(self._reference, case, float_precision(graph))
        return allowing_quantised_inputs(self._reference, case, self._tensors)
