"""Recognises an ONNX file that was exported in training mode."""

from pathlib import Path
from typing import NamedTuple

import onnx

from samegraph.parity.onnx_files.nodes import Constants, attributes_of


class TrainingNode(NamedTuple):
    """A node that behaves as in training, its model, and what it does in words."""

    model: onnx.ModelProto
    node: onnx.NodeProto
    behaviour: str


def training_node(path: Path) -> TrainingNode | None:
    """The file's first node that behaves as in training."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    constants = Constants(model, path, set())
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            # Before opset 14 there is no `training_mode`, and extra outputs mark training.
            if attributes_of(node, model).get("training_mode") or len(node.output) > 1:
                return TrainingNode(model, node, "uses the batch's statistics")
        elif node.op_type == "Dropout" and len(node.input) > 2:
            # Look up the constant values of the ratio and training_mode inputs, each through a
            # dummy node. A training_mode that is an input of the model has none.
            ratio, is_on = (
                constants.of(onnx.helper.make_node("Identity", [name], [])).values()
                for name in node.input[1:]
            )
            if is_on and all(array.all() for array in (*ratio, *is_on)):
                return TrainingNode(model, node, "drops values at random")
    return None
