"""Rewrites the operands and attributes of nodes from before opset 7 in their later form."""

from typing import Any

import onnx

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor

# These attributes were hints to an engine, or said what later opsets always do.
_OBSOLETE = ("broadcast", "consumed_inputs", "is_test", "output_sequence")
_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")


def upgrade(op: str, opset: int, operands: list[Any], attributes: dict[str, Any]) -> None:
    """Change a node's operands and attributes, in place, to what its reader takes."""
    for name in _OBSOLETE:
        attributes.pop(name, None)
    if op in _BINARY and "axis" in attributes:
        operands[1] = _aligned(operands[1], operands[0], attributes.pop("axis"))
    elif op == "PRelu" and operands[1].rank == 1 < operands[0].rank:
        operands[1] = _aligned(operands[1], operands[0], 1)
    elif op == "Reshape" and "shape" in attributes:
        operands.append(operands[0].builder.constant(attributes.pop("shape"), "int64"))
    elif op == "Cast" and isinstance(attributes["to"], str):
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"])
    elif op == "Pad" and "paddings" in attributes:
        attributes["pads"] = attributes.pop("paddings")
    elif op == "Upsample" and "height_scale" in attributes:
        attributes["scales"] = (1, 1, attributes.pop("height_scale"), attributes.pop("width_scale"))
    elif op == "Concat":
        attributes.setdefault("axis", 1)
    elif op == "Selu" and opset < 6:
        attributes |= {"alpha": 1.6732, "gamma": 1.0507} | attributes
    elif op == "Tile" and opset < 6:
        raise Unsupported("its form from before opset 6 is not supported")


def _aligned(x: Tensor, other: Tensor, axis: int) -> Tensor:
    """Add last axes to `x`, so that its first axis lines up with that axis of `other`."""
    return x.reshape(*x.shape, *[1] * (other.rank - other.axis(axis) - x.rank))
