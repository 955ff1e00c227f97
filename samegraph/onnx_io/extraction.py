"""Makes a model of part of an ONNX file."""

from collections.abc import Collection, Sequence

import onnx
from onnx import helper

from samegraph.graph.model import Array, Arrays
from samegraph.onnx_io.file import OnnxFile, inputs_of, needed_nodes, node_name
from samegraph.onnx_io.stored import embedded


class Extractor:
    """Builds models of parts of one file."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self.nodes = [
            (x, set(inputs_of(x)), {*x.output} - {""}) for x in needed_nodes(file.model.graph)
        ]
        """The file's nodes in order, each with the names of its inputs and of its outputs."""

    def model(
        self, values: Arrays, outputs: Sequence[onnx.ValueInfoProto]
    ) -> tuple[onnx.ModelProto, Arrays]:
        """Build the model that computes these outputs from the tensors that have `values`.

        Returns it with the values that it reads, which are its inputs.
        """
        whole, path = self._file.model.graph, self._file.path
        needed, made, nodes = {value.name for value in outputs}, set[str](), []
        for node, reads, writes in reversed(self.nodes):
            if any(name in needed and name not in values for name in writes):
                needed |= reads
                made |= writes
                nodes.append(node)
        inputs = {name: x for name, x in values.items() if name in needed and name not in made}
        graph = helper.make_graph(
            nodes[::-1],
            whole.name or "part",
            [declaration(name, array) for name, array in inputs.items()],
            outputs,
            [embedded(tensor, path) for tensor in whole.initializer if tensor.name in needed],
        )
        return model_like(self._file.model, graph), inputs


def with_their_constants(
    ordered: Sequence[onnx.NodeProto], chosen: Collection[str], given: Collection[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """List the chosen nodes, and those that compute whatever they read that is not `given`.

    Returns them in the order of `ordered`, with the names of all the tensors that they read.
    """
    nodes, read = [], set[str]()
    for node in reversed(ordered):
        if node_name(node) in chosen or any(x in read and x not in given for x in node.output):
            nodes.append(node)
            read.update(inputs_of(node))
    return nodes[::-1], read


def model_like(whole: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """Make a model of the graph, with the opsets and the functions of `whole`."""
    settings = {"opset_imports": whole.opset_import, "functions": whole.functions}
    # Before IR version 4, every initializer also had to be an input of the graph.
    return helper.make_model(graph, ir_version=max(whole.ir_version, 4), **settings)


def declaration(name: str, array: Array) -> onnx.ValueInfoProto:
    """Declare an input or output with the array's dtype and shape."""
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element_type, array.shape)
