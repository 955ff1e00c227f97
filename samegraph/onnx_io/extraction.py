"""Makes a model of part of an ONNX file."""

from collections.abc import Sequence

import onnx
from onnx import helper

from samegraph.graph.model import Array, Arrays
from samegraph.onnx_io.file import OnnxFile, inputs_of, topologically_sorted
from samegraph.onnx_io.stored import embedded


def extracted_model(
    file: OnnxFile, values: Arrays, outputs: Sequence[onnx.ValueInfoProto]
) -> tuple[onnx.ModelProto, Arrays]:
    """Build the model that computes these outputs from the tensors that have `values`.

    Returns it with the values that it reads, which are its inputs.
    """
    whole = file.model.graph
    needed, nodes = {value.name for value in outputs}, []
    for node in reversed(topologically_sorted(whole)):
        if any(name in needed and name not in values for name in node.output):
            needed.update(inputs_of(node))
            nodes.append(node)
    made = {name for node in nodes for name in node.output}
    inputs = {name: x for name, x in values.items() if name in needed and name not in made}
    graph = helper.make_graph(
        nodes[::-1],
        whole.name or "part",
        [declaration(name, array) for name, array in inputs.items()],
        outputs,
        [embedded(tensor, file.path) for tensor in whole.initializer if tensor.name in needed],
    )
    return model_like(file.model, graph), inputs


def model_like(whole: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """Make a model of the graph, with the opsets and the functions of `whole`."""
    settings = {"opset_imports": whole.opset_import, "functions": whole.functions}
    # Before IR version 4, every initializer also had to be an input of the graph.
    return helper.make_model(graph, ir_version=max(whole.ir_version, 4), **settings)


def declaration(name: str, array: Array) -> onnx.ValueInfoProto:
    """Declare an input or output with the array's dtype and shape."""
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element_type, array.shape)
