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
    ranges = _HALF_RANGES[operand]
    is_changed = False
    for tensor in model.graph.initializer:
        # A zero point has the weights' type too, but only one axis.
        if tensor.data_type in ranges and (operand == "bias" or len(tensor.dims) > 1):
            values = numpy_helper.to_array(tensor)
            clipped = np.asarray(values.clip(*ranges[tensor.data_type]))
            is_changed |= bool((clipped != values).any())
            tensor.CopyFrom(numpy_helper.from_array(clipped, tensor.name))
    if not (is_changed and any(word in op for op in operators for word in _PRODUCTS)):
        return None
    path = data.folder / "reduced-range.onnx"
    onnx.save(model, path, format="protobuf")
    reduced = replace(case, source=Source(file=str(path)))
    return FileCases.of_case(reference, reduced, data).add_group(case.nodes)
