"""Exports a network as a standard ONNX file with a free batch dimension."""

import ast
from collections import Counter
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import nn

from samegraph.graph.folding import fold

from .catalogue import NETWORKS
from .modules import seeded

_OPSET = 20


def export(name: str, seed: int, path: Path) -> None:
    network = seeded(name, seed)
    # Dropout is exported only while it trains. Folding switches it off again.
    for layer in network.modules():
        if isinstance(layer, nn.Dropout):
            layer.train()
    model = torch.onnx.export(
        network,
        (torch.zeros(2, *NETWORKS[name].input_shape),),
        input_names=["input"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        opset_version=_OPSET,
        dynamo=True,
        optimize=False,  # it would fold batch norm into the convolutions
        verbose=False,
    ).model
    fold(model)
    _name_after_modules(model)
    # The exporter's notes hold stack traces, with the paths of this machine.
    common.ClearMetadataAndDocStringPass()(model)
    model.graph.name = name
    ir.save(model, path, format="protobuf")


def _name_after_modules(model: ir.Model) -> None:
    """`layer1.0.conv2/Conv` tells a user where to look; `node_conv2d_2` does not."""
    seen: Counter[str] = Counter()
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2] if len(scopes) > 2 else ""
        name = f"{module}/{node.op_type}".lstrip("/")
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = f"{node.name}:0"
