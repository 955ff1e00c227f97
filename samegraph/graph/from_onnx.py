"""Reads an ONNX file into the canonical training graph, at one batch size."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from onnxscript import version_converter

from samegraph.errors import Unsupported
from samegraph.graph.folding import constant, fold, weight_names
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.modes import bypassed, pruned
from samegraph.graph.readers import READERS, as_written, shape_of

# Before it, shape inference counts a `ceil_mode` window that starts in the padding.
_LEAST_OPSET = 22


def read_onnx(path: Path, batch_size: int) -> Graph:
    model = ir.load(path, format="protobuf")
    stored = weight_names(model)
    if model.opset_imports[""] < _LEAST_OPSET:
        version_converter.convert_version(model, _LEAST_OPSET)
    _fix_batch_size(model, batch_size)
    fold(model)
    operators = [node for node in model.graph if node.op_type != "Constant"]
    if missing := sorted({node.op_type for node in operators} - set(READERS)):
        raise Unsupported(f"the canonical graph has no {', '.join(missing)}")

    nodes = tuple(_read_node(node) for node in operators)
    used = dict.fromkeys(name for node in nodes for name in (*node.inputs, node.output))
    values = {
        value.name: value
        for node in operators
        for value in (*node.inputs, *node.outputs)
        if value is not None and value.name in used
    }
    weights = {name: array for name in used if (array := constant(values[name])) is not None}
    statistics = {
        name for node in nodes if node.op == "BatchNormalization" for name in node.inputs[3:]
    }
    graph = Graph(
        nodes=nodes,
        types={
            name: TensorType(shape_of(values[name]), values[name].dtype.numpy().name)
            for name in used
        },
        inputs=tuple(value.name for value in model.graph.inputs),
        outputs=tuple(value.name for value in model.graph.outputs),
        weights=weights,
        parameters=tuple(name for name in weights if name in stored - statistics),
        buffers=tuple(name for name in weights if name in statistics),
    )
    identities = graph.nodes_of("Identity")
    return with_cross_entropy(bypassed(graph, identities))


def with_cross_entropy(graph: Graph) -> Graph:
    """Add the mean softmax cross-entropy of the first output against an input of labels."""
    logits = graph.outputs[0]
    labels = TensorType(graph.types[logits].shape[:1], "int64")
    loss = Node("loss", "SoftmaxCrossEntropyLoss", (logits, "labels"), "loss")
    return pruned(
        replace(
            graph,
            nodes=(*graph.nodes, loss),
            types={**graph.types, "labels": labels, "loss": TensorType(())},
            inputs=(*graph.inputs, "labels"),
            outputs=(*graph.outputs, "loss"),
            loss="loss",
        )
    )


def _fix_batch_size(model: ir.Model, batch_size: int) -> None:
    for value in model.graph.inputs:
        value.shape = ir.Shape([batch_size, *value.shape[1:]])
    for node in model.graph:
        for value in node.outputs:
            value.shape = None


def _read_node(node: ir.Node) -> Node:
    attributes = {
        name: as_written(attribute.value)
        if attribute.type == ir.AttributeType.FLOAT
        else attribute.value
        for name, attribute in node.attributes.items()
    }
    try:
        op, operands, resolved = READERS[node.op_type](*node.inputs, **attributes)
    except Unsupported as error:
        raise Unsupported(f"node {node.name} ({node.op_type}): {error}") from error
    if op == "Reshape":
        resolved = {"shape": shape_of(node.outputs[0])}
    inputs = tuple(value.name for value in operands if value is not None)
    return Node(node.name, op, inputs, node.outputs[0].name, resolved)
