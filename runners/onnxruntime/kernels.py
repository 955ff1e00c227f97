"""Reads from ONNX Runtime's optimised model which precision its products run in."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime as ort

from samegraph.config.settings import Target
from samegraph.onnx_io.file import FLOAT_PRODUCTS, INTEGER_PRODUCTS, all_graphs

from .sessions import Opener, session_options, uses_optional_provider

_FLOAT_TYPES = {
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.FLOAT16: "half",
    onnx.TensorProto.BFLOAT16: "half",
}


def save_optimised(options: ort.SessionOptions, folder: Path) -> Path:
    """Make a session save its optimised model in this folder, and return that file's path."""
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "weights")
    return folder / "optimised.onnx"


def weight_types(file: str, target: Target, opener: Opener) -> list[str]:
    """The `Runner.weight_types` of a file, from a second session with the same options."""
    # Another provider compiles the nodes into kernels that cannot be looked into.
    if uses_optional_provider(target):
        return []
    options = session_options(target)
    with TemporaryDirectory() as folder:
        path = save_optimised(options, Path(folder))
        opener(file, target, options)
        graphs = list(all_graphs(onnx.load(path, load_external_data=False).graph))
    nodes = [node for graph in graphs for node in graph.node]
    stored = {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    for node in nodes:
        if node.op_type == "Cast":
            stored[node.output[0]] = onnx.helper.get_node_attr_value(node, "to")
    types = []
    for node in nodes:
        if INTEGER_PRODUCTS.fullmatch(node.op_type):
            types.append("integer")
        elif FLOAT_PRODUCTS.fullmatch(node.op_type):
            types.append(_FLOAT_TYPES.get(stored.get(node.input[1]), "float32"))
    return types
