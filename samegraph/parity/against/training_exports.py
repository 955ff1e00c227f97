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
            if attributes_of(node, model).get("training_mode") or len(node.output) > 1:
                return TrainingNode(model, node, "uses the batch's statistics")
        elif node.op_type == "Dropout" and len(node.input) > 2:
            # Wrap the ratio and training_mode inputs in a dummy node, to look up their constant
            # values.
            switch = onnx.helper.make_node("Identity", node.input[1:], [])
            if all(array.all() for array in constants.of(switch).values()):
                return TrainingNode(model, node, "drops values at random")
    return None
