"""Gradients that the training release lacks, or has no CUDA kernel for."""

import json

from onnxruntime.capi import _pybind_state as core


def register_zero_gradients() -> None:
    """Give Ceil, Floor and Sign a zero gradient. The gradient builder would fail at them."""
    for op in ("Ceil", "Floor", "Sign"):
        zeros = [_node("Shape", ["I(0)"], "shape"), _node("ConstantOfShape", ["shape"], "GI(0)")]
        core.register_gradient_definition(f"::{op}", zeros)


def register_max_pool_gradient() -> None:
    """Replace MaxPool's gradient, which runs only on the CPU.

    This one adds each value where its window's maximum was.
    """
    nodes = [
        _node("Flatten", ["GO(0)"], "values", axis=0),
        _node("Flatten", ["O(1)"], "indices", axis=0),
        _node("Flatten", ["I(0)"], "row", axis=0),
        _node("Shape", ["row"], "row_shape"),
        _node("Shape", ["I(0)"], "shape"),
        _node("GatherElementsGrad", ["values", "row_shape", "indices"], "sums", "com.microsoft", 1),
        _node("Reshape", ["sums", "shape"], "GI(0)"),
    ]
    core.register_gradient_definition("::MaxPool", nodes)


def _node(
    op: str, inputs: list[str], output: str, domain: str = "", axis: int | None = None
) -> core.GradientNodeDefinition:
    """I and O are the forward node's inputs and outputs, and GI and GO their gradients."""
    node = core.GradientNodeDefinition()
    node.op_type, node.domain, node.inputs, node.outputs = op, domain, inputs, [output]
    if axis is not None:
        attribute = core.GradientNodeAttributeDefinition()
        attribute.name, attribute.value_json = "axis", json.dumps(axis)
        attribute.dtype, attribute.is_tensor = "int", False
        node.attributes = [attribute]
    return node
