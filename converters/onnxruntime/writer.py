"""Writes a lowered graph as an ONNX model."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from samegraph.backends.contracts import Program, Source
from samegraph.errors import Unsupported
from samegraph.graph.builder import GraphBuilder
from samegraph.graph.model import Array, Graph, Node, TensorType
from samegraph.graph.operators import OperatorTable

from .table import Call

_OPSET_FOR_OTHER_ENGINES = 21


def file_or_graph(
    graph: Graph,
    source: Source | None,
    table: OperatorTable,
    avoided: Collection[str] = (),
    renames: bool = False,
) -> Program:
    """The program of another engine that reads ONNX: the user's file, or else the graph's bytes.

    With `renames`, the graph's tensors are numbered. The program's `handles` has their new names.
    """
    if source and source.file:
        return Program(graph, source.file, {})
    # CachedAttention would become ONNX Runtime's own GroupQueryAttention.
    graph = table.lower(graph, avoided=["CachedAttention", *avoided])
    names = {name: f"t{index}" if renames else name for index, name in enumerate(graph.types)}
    return Program(graph, serialised(graph, table, _OPSET_FOR_OTHER_ENGINES, names), names)


def serialised(graph: Graph, table: OperatorTable, opset: int, names: dict[str, str]) -> bytes:
    """Write the graph as ONNX bytes. `names` gives each tensor's name in the model."""
    # Weights that train are inputs, so that the runner holds them and updates them in place.
    inputs = dict.fromkeys(graph.inputs + (graph.state if graph.training else ()))
    stored = {name: array for name, array in graph.weights.items() if name not in inputs}
    if sum(array.nbytes for array in stored.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise Unsupported("the constants do not fit in the 2 GB of one ONNX message")
    model = onnx.ModelProto(graph=onnx.GraphProto(name="samegraph"))
    model.graph.input.extend(_declared(names[name], graph.types[name]) for name in inputs)
    model.graph.output.extend(_declared(names[name], graph.types[name]) for name in graph.outputs)
    for name, array in stored.items():
        model.graph.initializer.append(numpy_helper.from_array(array, names[name]))
    writer = _NodeWriter(model.graph, names)
    for node in graph.nodes:
        writer.append(node, table.apply(node, [names[name] for name in node.inputs], graph.types))
    model.opset_import.append(helper.make_opsetid("", opset))
    model.ir_version = helper.find_min_ir_version_for(list(model.opset_import))
    domains = {node.domain for node in model.graph.node} - {""}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    return bytes(model.SerializeToString())


def element_type(dtype: str) -> int:
    if dtype == "bfloat16":  # which NumPy lacks
        return int(onnx.TensorProto.BFLOAT16)
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _declared(name: str, kind: TensorType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(kind.dtype), kind.shape)


class _NodeWriter:
    def __init__(self, proto: onnx.GraphProto, names: dict[str, str]) -> None:
        self._proto, self._names = proto, names
        self._fresh_name = GraphBuilder(names.values()).fresh_name

    def append(self, node: Node, call: Call) -> None:
        first, *extra_outputs = (self._names[name] for name in node.outputs)
        inputs = [self._operand(operand, first) for operand in call.operands]
        saved = [self._fresh_name(f"{first}:saved") for _ in range(call.saved_outputs)]
        skipped = [self._fresh_name(f"{first}:skipped") for _ in range(call.skipped_outputs)]
        name = self._fresh_name(f"{node.name}:{node.op}")  # the runtime refuses two of one name
        made = helper.make_node(
            call.op_type, inputs, [*skipped, first, *saved, *extra_outputs], name
        )
        made.attribute.extend(helper.make_attribute(*pair) for pair in call.attributes.items())
        made.domain = call.domain
        self._proto.node.append(made)

    def _operand(self, operand: str | Array | None, stem: str) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        name = self._fresh_name(f"{stem}:operand")
        self._proto.initializer.append(numpy_helper.from_array(operand, name))
        return name
