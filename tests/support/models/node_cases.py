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
from samegraph.onnx_io.file import has_quantised_operators, open_onnx, subgraphs_of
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


def single_node_cases():
    """All of them, by operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = load_model_tests(kind="node")
    by_operator = defaultdict(list)
    for case in loaded:
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return dict(sorted(by_operator.items()))


def onnx_cases(are_quantised=False):
    """By operator, those of a single node that samegraph reads."""
    found = {
        op: [x for x in cases if has_quantised_operators(x.model) == are_quantised]
        for op, cases in single_node_cases().items()
        if op in READERS and not cases[0].model.graph.node[0].domain
    }
    return {op: cases for op, cases in found.items() if cases}


def prepared(case, parent):
    """Operands such as axes are inputs in these cases, and constants in any real model."""
    folder, op = parent / case.name, case.model.graph.node[0].op_type
    folder.mkdir()
    given, expected = ([_array(each) for each in side] for side in case.data_sets[0])
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in given + expected):
        return NodeCase(case.name, op, None, "its values are not tensors of plain numbers")
    inputs = dict(zip((value.name for value in case.model.graph.input), given, strict=True))
    try:
        for count in range(len(inputs), -1, -1):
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


def _read(original, fed, inputs, path):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    stored = (numpy_helper.from_array(x, name) for name, x in inputs.items() if name not in fed)
    model.graph.initializer.extend(stored)
    onnx.save(model, path)
    types = {name: TensorType(x.shape, x.dtype.name) for name, x in fed.items()}
    trained = None if has_quantised_operators(model) else ()
    # A branch or a number of steps is decided by given values, as `--input` gives them.
    known = fed if subgraphs_of(model.graph.node[0]) else None
    return read_onnx(
        open_onnx(path), Inputs(types, 1, has_free_batch=False), trained=trained, known=known
    )


def outcomes(lab, backend, cases):
    """By name: `pass`, or `refused: ...`, `wrong: ...` or `crashed: ...`."""
    worker = lab.worker(backend, "infer")
    return {
        case.name: worker.rpc().conform(folder=case.folder)
        if case.folder
        else f"refused: {case.refusal}"
        for case in cases
    }
