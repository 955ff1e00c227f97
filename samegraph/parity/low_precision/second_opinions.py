"""Further checks of a node that has failed, which reveal saturation or a misread file."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from samegraph.backends.contracts import Source
from samegraph.parity.checks.low_precision import compare_group
from samegraph.parity.low_precision.cases import FileCases
from samegraph.parity.low_precision.tensors import QUANTIZE
from samegraph.parity.observation import OUTPUT
from samegraph.parity.onnx_files.evaluators import EVALUATORS
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference_data import Case, ReferenceData

# By operand: the middle half of the range of each of its types. Two products of such weights fit
# in 16 bits, and such a bias leaves room for a sum in 32 bits.
_HALF_RANGES = {
    "weights": {onnx.TensorProto.INT8: (-64, 63), onnx.TensorProto.UINT8: (64, 191)},
    "bias": {onnx.TensorProto.INT32: (-(2**30), 2**30)},
}
_PRODUCTS = ("Conv", "Gemm", "MatMul", "Attention")


def _file_of(case: Case) -> Path:
    assert case.source is not None
    return Path(str(case.source.file))


def is_confirmed(case: Case) -> bool:
    """Whether an engine that knows nothing of the canonical graph gives the case's outputs."""
    for engine in EVALUATORS.values():
        with suppress(Exception):
            outputs = engine(_file_of(case), case.inputs, list(case.expected[OUTPUT]))
            if all(finding.passed for finding in compare_group(case, outputs)):
                return True
    return False


def with_reduced_range(
    reference: Reference, case: Case, operand: str, data: ReferenceData
) -> Path | None:
    """Store the case of a product whose `weights` or `bias` is clipped to half its type's range.

    Returns its path, or None if that changes nothing.
    """
    model = onnx.load(_file_of(case), format="protobuf")
    operators = [node.op_type for node in model.graph.node if node.op_type != "MatMulNBits"]
    quantised = {node.input[0] for node in model.graph.node if node.op_type == QUANTIZE}
    is_changed = False
    for name, tensor in _stored_tensors(model.graph).items():
        values = reduced = numpy_helper.to_array(tensor)
        # A zero point has the weights' type too, but only one axis.
        if operand == "weights" and values.ndim < 2:
            continue
        if limits := _HALF_RANGES[operand].get(tensor.data_type):
            reduced = np.asarray(values.clip(*limits))
        elif operand == "weights" and name in quantised:  # as after quantisation-aware training
            reduced = values / values.dtype.type(2)
        is_changed |= not np.array_equal(reduced, values)
        tensor.CopyFrom(numpy_helper.from_array(reduced, tensor.name))
    if not (is_changed and any(word in op for op in operators for word in _PRODUCTS)):
        return None
    path = data.folder / "reduced-range.onnx"
    onnx.save(model, path, format="protobuf")
    changed = replace(case, source=Source(file=str(path)))
    return FileCases.of_case(reference, changed, data).add_group(case.nodes)


def _stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The initializers and the values of Constant nodes, by the name that nodes read them by."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    return stored
