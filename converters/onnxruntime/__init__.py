"""ONNX Runtime gets the graph as ONNX again, in a version that its last training release reads."""

import onnx
from onnx import helper, numpy_helper

from samegraph.contracts import Program, Source, Target
from samegraph.graph.model import Graph, Node

from . import operators  # noqa: F401 (it registers them)
from .table import OPERATORS, Call

_OPSET = 17
_IR_VERSION = 8


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    graph = OPERATORS.lower(graph)
    model = helper.make_model(
        onnx.GraphProto(name="samegraph"),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    # Weights that train are inputs, so that the runner holds them and updates them in place.
    inputs = graph.inputs + (graph.state if graph.training else ())
    model.graph.input.extend(_declared(graph, name) for name in inputs)
    model.graph.output.extend(_declared(graph, name) for name in graph.outputs)
    for name, array in graph.weights.items():
        if name not in inputs:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in graph.nodes:
        _append(model.graph, node, OPERATORS.apply(node, list(node.inputs), graph.types))
    return Program(graph, model.SerializeToString(), {name: name for name in inputs})


def _declared(graph: Graph, name: str) -> onnx.ValueInfoProto:
    kind = graph.types[name]
    element = {"float32": onnx.TensorProto.FLOAT, "int64": onnx.TensorProto.INT64}[kind.dtype]
    return helper.make_tensor_value_info(name, element, kind.shape)


def _append(proto: onnx.GraphProto, node: Node, call: Call) -> None:
    inputs = []
    for position, operand in enumerate(call.operands):
        if isinstance(operand, str):
            inputs.append(operand)
        else:
            inputs.append(f"{node.output}:operand{position}")
            proto.initializer.append(numpy_helper.from_array(operand, inputs[-1]))
    outputs = [node.output, *(f"{node.output}:saved{n}" for n in range(call.saved_outputs))]
    proto.node.append(helper.make_node(call.op_type, inputs, outputs, node.name, **call.attributes))
