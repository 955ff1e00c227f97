"""An ONNX node's attributes and constants, and its description for a report."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from samegraph.errors import Unsupported
from samegraph.graph.model import Array, Arrays, TensorType
from samegraph.graph.shapes import format_shape
from samegraph.onnx_io.file import inputs_of, subgraphs_of
from samegraph.onnx_io.stored import array_of


def describe_onnx_node(
    node: onnx.NodeProto, graph: onnx.GraphProto, tensors: Mapping[str, Array | TensorType]
) -> dict[str, Any]:
    """Describe the node in the form of `Parity.node`, leaving out tensors of unknown type."""
    known = {name: (str(x.dtype), x.shape) for name, x in tensors.items()}
    for stored in graph.initializer:
        dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
        known[stored.name] = (str(dtype), tuple(stored.dims))

    def typed(names: list[str]) -> list[list[str]]:
        return [[x, known[x][0], format_shape(known[x][1])] for x in names if x in known]

    texts = (helper.printable_attribute(each).partition(" = ") for each in node.attribute)
    return {
        "op": node.op_type,
        "attributes": {name: value for name, _, value in texts},
        "inputs": typed(node.input),
        "outputs": typed(node.output),
    }


def attributes_of(node: onnx.NodeProto, model: onnx.ModelProto) -> dict[str, Any]:
    """The node's scalar, string and list attributes, with the defaults that it leaves out."""
    given = list(node.attribute)
    with suppress(onnx.defs.SchemaError, KeyError):
        version = {entry.domain: entry.version for entry in model.opset_import}[node.domain]
        declared = onnx.defs.get_schema(node.op_type, version, node.domain).attributes.values()
        given = [each.default_value for each in declared if each.default_value.name] + given
    values = {each.name: helper.get_attribute_value(each) for each in given}
    return {name: x for name, x in values.items() if isinstance(x, int | float | bytes | list)}


class Constants:
    """A file's stored tensors: its initializers and Constant nodes, in subgraphs too."""

    def __init__(self, model: onnx.ModelProto, path: Path, varying: set[str]) -> None:
        """The `varying` tensors depend on the model's inputs."""
        self._path, self._varying = path, varying
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._stored = self._stored_in(model.graph)

    def _stored_in(self, graph: onnx.GraphProto) -> Arrays:
        values = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                values[node.output[0]] = helper.get_attribute_value(node.attribute[0])
        arrays = {}
        for name, value in values.items():
            with suppress(Unsupported):  # strings, and types that NumPy lacks
                is_tensor = isinstance(value, onnx.TensorProto)
                arrays[name] = array_of(value, self._path) if is_tensor else np.asarray(value)
        return {name: array for name, array in arrays.items() if array.dtype.kind in "fiub"}

    def of(self, node: onnx.NodeProto) -> Arrays:
        """The constants that a node reads, directly or through nodes that read only constants."""
        found: Arrays = {}
        waiting = inputs_of(node)[::-1]
        seen = set(self._varying)
        while waiting:
            if (name := waiting.pop()) in self._stored:
                found[name] = self._stored[name]
            elif name not in seen and name in self._producers:
                seen.add(name)
                waiting += inputs_of(self._producers[name])[::-1]
        return found | self._in_bodies(node)

    def _in_bodies(self, node: onnx.NodeProto) -> Arrays:
        found: Arrays = {}
        for body in subgraphs_of(node):
            found |= self._stored_in(body)
            for inner in body.node:
                found |= self._in_bodies(inner)
        return found
