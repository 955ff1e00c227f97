"""ONNX Runtime with a fault in one node of a file.

In a worker this file is the converter. It alters every file that has the node before the engine
sees it, so the fault shows wherever that node runs.
"""

import os
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

from samegraph.backends.catalogue import BACKENDS
from samegraph.backends.definition import Backend
from samegraph.enums import Mode
from samegraph.plugins import load_plugin

# By operator, the position of the input that each fault alters.
_OPERANDS = {
    "QuantizeLinear": {"scale": 1, "zero-point": 2},
    "DequantizeLinear": {"swapped-channels": 0, "scale": 1, "zero-point": 2},
    "MatMulNBits": {"swapped-channels": 1, "scale": 2},
    "MatMulInteger": {"swapped-channels": 1, "zero-point": 3},
    "QLinearConv": {"swapped-channels": 3, "scale": 4, "zero-point": 2},
    "NonMaxSuppression": {"zero-point": 2},  # it keeps one box too many
}
# An int32 sum saturates as if it had 13 bits, and a uint8 result as if it were signed.
_LIMITS = {
    "MatMulInteger": np.int32([-(2**12), 2**12 - 1]),
    "QuantizeLinear": np.uint8([0, 127]),
    "QLinearConv": np.uint8([0, 127]),
}
_FUSED_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul")
FAULTS = ("scale", "zero-point", "swapped-channels", "saturation")
_folder, _numbers = TemporaryDirectory(), count()


def _holder(graph, node):
    """The node whose inputs a fault alters. For a QDQ product, it dequantises the weights."""
    if node.op_type not in _FUSED_WITH_WEIGHTS:
        return node
    return next((each for each in graph.node if node.input[1] in each.output), node)


def nodes_for(model, fault):
    """The names of the nodes that can have this fault."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    if fault == "saturation":
        return [node.name for node in graph.node if node.op_type in _LIMITS]
    names = []
    for node in graph.node:
        holder = _holder(graph, node)
        position = _OPERANDS.get(holder.op_type, {}).get(fault)
        is_stored = position is not None and stored.intersection(holder.input[position:][:1])
        if is_stored and node.input[0] not in stored:
            names.append(node.name)
    return names


def _altered(values, fault, axis):
    if fault == "scale":
        return values * values.dtype.type(1.03)
    if fault == "zero-point":
        return np.where(values < np.iinfo(values.dtype).max, values + 1, values - 1)
    return values.take([1, 0, *range(2, values.shape[axis])], axis)


def _saturate(graph, node):
    """Clip the node's output. Older opsets clip only floats."""
    limits = _LIMITS[node.op_type]
    graph.initializer.extend(map(numpy_helper.from_array, np.float32(limits), ["low", "high"]))
    kind = helper.np_dtype_to_tensor_dtype(limits.dtype)
    added = [
        helper.make_node("Cast", ["unsaturated"], ["widened"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Clip", ["widened", "low", "high"], ["clipped"]),
        helper.make_node("Cast", ["clipped"], [node.output[0]], to=kind),
    ]
    node.output[0] = "unsaturated"
    for position, each in enumerate(added, list(graph.node).index(node) + 1):
        graph.node.insert(position, each)


def plant(graph, node, fault):
    """Alter this node of the graph."""
    if fault == "saturation":
        _saturate(graph, node)
        return
    holder = _holder(graph, node)
    position = _OPERANDS[holder.op_type][fault]
    (tensor,) = (each for each in graph.initializer if each.name == holder.input[position])
    is_by_column = node.op_type in ("MatMul", "MatMulInteger")
    values = _altered(numpy_helper.to_array(tensor), fault, -1 if is_by_column else 0)
    graph.initializer.append(numpy_helper.from_array(np.asarray(values), "planted"))
    holder.input[position] = "planted"


def convert(graph, target, source):
    model = onnx.load(source.file) if source else onnx.ModelProto()
    for node in [each for each in model.graph.node if each.name == os.environ["PLANTED_NODE"]]:
        plant(model.graph, node, os.environ["PLANTED_FAULT"])
        source = replace(source, file=str(Path(_folder.name, f"{next(_numbers)}.onnx")))
        onnx.save(model, source.file)
    return load_plugin("converters.onnxruntime").convert(graph, target, source)


def with_fault(fault, node):
    """The backend that has this fault in the node of this name."""
    runner = BACKENDS["onnxruntime"].runners[Mode.INFER]
    variables = runner.framework.variables | {"PLANTED_FAULT": fault, "PLANTED_NODE": node}
    framework = replace(runner.framework, variables=variables)
    return Backend(__file__, {Mode.INFER: replace(runner, framework=framework)})
