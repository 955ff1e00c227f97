"""Removes an ONNX model's shape arithmetic, and leaves its weights and dropout alone."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer


def fold(model: ir.Model) -> None:
    weights = _weight_names(model)

    def keeps_weights(node: ir.Node) -> bool | None:
        reads_weights = any(value and value.name in weights for value in node.inputs)
        return False if reads_weights or node.op_type == "Dropout" else None

    # Constant folding deletes a Dropout that is switched off.
    _set_dropout(model, training=True)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=keeps_weights)
    _set_dropout(model, training=False)
    for node in model.graph:
        if node.op_type == "Conv" and len(node.inputs) == 3:
            bias = node.inputs[2]
            values = _constant(bias)
            # PyTorch's exporter gives a convolution without a bias one made of zeros.
            if values is not None and bias.name not in weights and not values.any():
                node.resize_inputs(2)
    common.RemoveUnusedNodesPass()(model)
    for name in sorted(_weight_names(model) - weights):
        _as_node(model.graph, model.graph.initializers[name])


def _as_node(graph: ir.Graph, stored: ir.Value) -> None:
    """Turn an initializer into a Constant node, or it would be taken for a weight and trained."""
    if stored.const_value.size > 1:
        node = ir.node("Constant", [], {"value": stored.const_value})
        graph.insert_before(graph[0], node)
        stored.replace_all_uses_with(node.outputs[0])
        del graph.initializers[stored.name]


def _weight_names(model: ir.Model) -> set[str]:
    return {
        name for name, value in model.graph.initializers.items() if value.dtype.is_floating_point()
    }


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else np.asarray(tensor.numpy())


def _set_dropout(model: ir.Model, training: bool) -> None:
    for node in model.graph:
        if node.op_type == "Dropout":
            switch = ir.node("Constant", [], {"value": ir.tensor(np.array(training))})
            node.prepend(switch)
            node.resize_inputs(3)
            node.replace_input_with(2, switch.outputs[0])
