"""ONNX's own operator cases, and what becomes of each on a backend."""

import warnings
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from samegraph.errors import BadModel
from samegraph.graph.model import TensorType
from samegraph.graph.passes.modes import for_inference
from samegraph.onnx_io.file import OLDEST_OPSET, has_quantised_operators, open_onnx
from samegraph.onnx_io.from_onnx import read_onnx
from samegraph.onnx_io.inputs import Inputs
from samegraph.onnx_io.operators.table import READERS
from samegraph.parity.observation import OUTPUT
from samegraph.parity.reference_data import Case, ReferenceData


@dataclass(frozen=True)
class NodeCase:
    name: str
    op: str
    folder: str | None
    """Its evidence, unless it has no canonical graph."""
    refusal: str | None = None


def onnx_cases(are_quantised=False):
    """By operator, those of a single node that samegraph reads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = load_model_tests(kind="node")
    by_operator = defaultdict(list)
    for case in loaded:
        nodes = case.model.graph.node
        is_single = len(nodes) == 1 and "_expanded" not in case.name
        is_read = nodes[0].op_type in READERS and not nodes[0].domain
        if is_single and is_read and has_quantised_operators(case.model) == are_quantised:
            by_operator[nodes[0].op_type].append(case)
    return dict(sorted(by_operator.items()))


def prepared(case, parent):
    """Operands such as axes are inputs in these cases, and constants in any real model."""
    folder, op = parent / case.name, case.model.graph.node[0].op_type
    folder.mkdir()
    given, expected = ([_array(each) for each in side] for side in case.data_sets[0])
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in given + expected):
        return NodeCase(case.name, op, None, "its values are not tensors of plain numbers")
    if not op.startswith("Cast"):  # many cases are in float64 for no reason of their own
        given, expected = ([_single(array) for array in side] for side in (given, expected))
    inputs = dict(zip((value.name for value in case.model.graph.input), given, strict=True))
    try:
        for count in (len(inputs), 1, 0):
            fed = dict(list(inputs.items())[:count])
            graph = _read(case.model, fed, inputs, folder / "model.onnx")
            if "known only at run time" not in (graph.unsupported_reason or ""):
                break
    except BadModel as error:
        return NodeCase(case.name, op, None, str(error))
    if graph.unsupported_reason:
        return NodeCase(case.name, op, None, graph.unsupported_reason)
    if graph.stored_dtypes:
        return NodeCase(case.name, op, None, "only engines that read the file run its element type")
    graph = for_inference(graph)
    outputs = {OUTPUT: dict(zip(graph.outputs, expected, strict=True))}
    ReferenceData(folder).add("program", Case(graph, fed, outputs, {}))
    return NodeCase(case.name, op, str(folder))


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _single(array):
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _read(original, fed, inputs, path):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for entry in model.opset_import:  # a case has the oldest opset with its operator as it is now
        entry.version = max(entry.version, OLDEST_OPSET)
    stored = (numpy_helper.from_array(x, name) for name, x in inputs.items() if name not in fed)
    model.graph.initializer.extend(stored)
    onnx.save(model, path)
    types = {name: TensorType(x.shape, x.dtype.name) for name, x in fed.items()}
    return read_onnx(open_onnx(path), Inputs(types, 1, has_free_batch=False), trained=())


def outcomes(lab, backend, cases):
    """By name: `pass`, or `refused: ...`, `wrong: ...` or `crashed: ...`."""
    worker = lab.worker(backend, "infer")
    return {
        case.name: worker.rpc().conform(folder=case.folder)
        if case.folder
        else f"refused: {case.refusal}"
        for case in cases
    }
