"""Finds the submodule at which an export differs from its PyTorch module."""

from dataclasses import replace
from functools import cache
from typing import Any

from samegraph.backends.executable import Executable
from samegraph.graph.model import Arrays
from samegraph.graph.shapes import format_shape
from samegraph.parity.findings import at_node
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.onnx_files.tracing import TensorIndex
from samegraph.parity.reference_data import Case
from samegraph.plugins import load_plugin
from samegraph.results.records import Parity

# The largest relative error at which a tensor of the export can count as equal to the module's.
_SAME = 1e-4
# Blame a call only if it multiplies the error by this much. Otherwise the fault may be earlier.
_JUMP = 10


def with_submodule(parity: Parity, module: Executable, case: Case, exported: Arrays) -> Parity:
    """Give the exporter as the cause of a failure, and name the submodule if it can be found.

    `module` runs the source module. `exported` holds every tensor that the exported graph computes
    from the case's inputs.
    """
    call = None
    if parity.direction == "forward":
        with load_plugin("zoo.calls").recording(module.runner.program.native.network) as record:
            outputs_of(module, case.inputs)
        tolerance = min(_SAME, *case.bounds[OUTPUT].values())
        call = _first_departing(record, TensorIndex(exported), tolerance)
    if call is None:
        detail = f"{parity.detail}; the submodule at fault is not known"
        return replace(parity, cause="exporter", detail=detail)
    name = call.submodule or call.function
    where = f"the submodule {name}" if call.submodule else "the module's own forward"

    def typed(role: str, indexes: list[int]) -> list[list[str]]:
        arrays = [record.tensors[index] for index in indexes]
        return [[role, array.dtype.name, format_shape(array.shape)] for array in arrays]

    node = {
        "op": call.function,
        "attributes": call.arguments,
        "inputs": typed("input", call.inputs),
        "outputs": typed("output", call.outputs),
    }
    detail = f"the export differs from its module at {call.function} in {where}: {parity.detail}"
    return at_node(replace(parity, detail=detail), name, node, cause="exporter")


def _first_departing(record: Any, exported: TensorIndex, tolerance: float) -> Any:
    """Find the first PyTorch call that the export gets wrong, of those that feed a wrong output.

    The export has tensors that equal that call's inputs, but none that equals its result. `record`
    (a `zoo.calls.Record`) lists the module's calls and their tensors. Returns None if no call is
    clearly at fault.
    """

    @cache
    def error_of(index: int) -> float:
        return exported.nearest(record.tensors[index])[0]

    # Walk back from the outputs through wrong tensors, so the last suspect is the earliest call.
    leading, suspects = set(record.outputs), []
    for call in reversed(record.calls):
        if wrong := [x for x in call.outputs if x in leading and error_of(x) > tolerance]:
            leading.update(call.inputs)
            suspects.append((call, max(map(error_of, wrong))))
    if not suspects:
        return None
    call, error = suspects[-1]
    return call if error > _JUMP * max(map(error_of, call.inputs)) else None
