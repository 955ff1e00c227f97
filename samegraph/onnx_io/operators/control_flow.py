"""If, Loop and Scan, where the shapes or the given values decide which steps they take.

The branch that is taken becomes part of the graph, and a loop is unrolled.
"""

from collections.abc import Callable
from typing import Any

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import GraphBuilder, Tensor, stack
from samegraph.graph.padding import Ints

from .table import reads

Body = Callable[..., list[Any]]
"""Reads a subgraph on these inputs, and returns its outputs: tensors or sequences."""


def _decided(tensor: Tensor, what: str) -> int:
    try:
        return int(tensor.static().item())
    except Unsupported:
        raise Unsupported(f"{what} depends on the data") from None


@reads("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Any]:
    return then_branch() if _decided(condition, "the branch that it takes") else else_branch()


@reads("Loop")
def loop(
    max_trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *first: Any,
    body: Body,
    builder: GraphBuilder,
) -> list[Any]:
    what = "its number of steps"
    limit = _decided(max_trip_count, what) if max_trip_count else None
    carried = list(first)
    scanned: list[list[Tensor]] = []
    while (limit is None or len(scanned) < limit) and (not condition or _decided(condition, what)):
        step = builder.constant(len(scanned), "int64")
        condition, *results = body(step, builder.constant(True), *carried)
        carried = results[: len(first)]
        scanned.append(results[len(first) :])
    return carried + [stack(values, 0) for values in zip(*scanned, strict=True)]


@reads("Scan")
def scan(
    *operands: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    opset: int,
) -> list[Tensor]:
    if opset < 9:
        raise Unsupported("its form from before opset 9 is not supported")
    states = list(operands[:-num_scan_inputs])
    inputs = []
    for index, x in enumerate(operands[-num_scan_inputs:]):
        x = x.move_axis(_entry(scan_input_axes, index), 0)
        inputs.append(x.flip(0) if _entry(scan_input_directions, index) else x)
    if not inputs[0].shape[0]:  # ONNX Runtime can crash on such a Scan
        raise BadModel("the axis that it scans is empty")
    scanned = []
    for step in range(inputs[0].shape[0]):
        results = body(*states, *(x.select(0, step) for x in inputs))
        scanned.append(results[len(states) :])
        states = results[: len(states)]
    outputs = []
    for index, values in enumerate(zip(*scanned, strict=True)):
        ordered = values[::-1] if _entry(scan_output_directions, index) else values
        outputs.append(stack(ordered, _entry(scan_output_axes, index)))
    return states + outputs


def _entry(attribute: Ints, index: int) -> int:
    return attribute[index] if attribute else 0
