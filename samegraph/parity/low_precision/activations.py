"""Copies a 4-bit file so that its products keep their activations in float32."""

from pathlib import Path

import onnx

from samegraph.onnx_io.file import all_graphs, open_onnx
from samegraph.onnx_io.stored import embedded


def with_float_activations(path: str, folder: Path) -> str | None:
    """Write a copy whose MatMulNBits nodes have no `accuracy_level`, and return its path.

    Returns None if that would not stop an engine from rounding the activations.
    """
    file = open_onnx(Path(path))
    graphs = list(all_graphs(file.model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    levels = [x for node in nodes for x in node.attribute if x.name == "accuracy_level" and x.i]
    # ONNX Runtime fuses such a node and its MatMul into a MatMulNBits that rounds.
    if not levels or any(node.op_type == "DequantizeLinear" for node in nodes):
        return None
    for level in levels:
        level.i = 0
    for tensor in (tensor for graph in graphs for tensor in graph.initializer):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(embedded(tensor, file.path))
    copy = folder / "float-activations.onnx"
    onnx.save(file.model, copy, save_as_external_data=True, location=f"{copy.name}.data")
    return str(copy)
