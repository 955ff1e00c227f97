"""Writes some nodes of a quantised or half-precision file as a model of their own."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from samegraph.graph.model import Array, Arrays
from samegraph.onnx_io.extraction import model_like, with_their_constants
from samegraph.onnx_io.file import node_name
from samegraph.onnx_io.stored import embedded, plain_dtype
from samegraph.onnx_io.stored_types import element_type
from samegraph.parity.low_precision.groups import Nodes, RoundingGroups
from samegraph.parity.low_precision.tensors import DEQUANTIZE, QUANTIZE, FileTensors
from samegraph.parity.low_precision.ties import without_ties
from samegraph.parity.overflow import clipped_to_float16

# Added to the name of a tensor whose dtype NumPy lacks, for its float32 copy.
_AS_FLOAT = ":float32"


@dataclass(frozen=True)
class Extract:
    """A small model, with the inputs that its nodes had in the whole file."""

    model: onnx.ModelProto
    inputs: Arrays
    outputs: dict[str, str]
    """For each of its outputs, the name of that tensor in the whole file."""


def extracted(tensors: FileTensors, groups: RoundingGroups, nodes: Nodes) -> Extract:
    """Make a model of these nodes and their weights. Its outputs are what other nodes read."""
    chosen = {node_name(node) for node in nodes}
    kept, needed = with_their_constants(tensors.nodes, chosen, tensors.computed)
    made = {name for node in kept for name in node.output}
    given = {x: tensors.values[x] for x in sorted(needed - made) if x in tensors.computed}
    whole = tensors.file.model
    graph = helper.make_graph([], whole.graph.name or "group", [], [])
    for name in sorted(needed & tensors.initializers.keys()):
        graph.initializer.append(embedded(tensors.initializers[name], tensors.file.path))
    inputs: Arrays = {}
    for name, values in without_ties(given, nodes, tensors).items():
        if groups.is_fed(name):
            inputs |= _add_input(graph, name, _rounded(values, tensors.dtype(name)))
        else:
            graph.initializer.append(numpy_helper.from_array(values, name))
    graph.node.extend(kept)
    outputs = {}
    for name in _outputs(tensors, nodes, needed):
        outputs[_add_output(graph, name, _dtype_of(name, tensors))] = name
    return Extract(model_like(whole, graph), inputs, outputs)


def _outputs(tensors: FileTensors, nodes: Nodes, read_inside: set[str]) -> list[str]:
    chosen = {node_name(node) for node in nodes}
    names = []
    for name in (name for node in nodes for name in node.output):
        readers = [x for x in tensors.consumers.get(name, []) if node_name(x) not in chosen]
        # Leave out what a conversion hands on inside the group: an output would prevent the fusion.
        operator = tensors.producers.get(name, nodes[0]).op_type
        is_conversion = operator in (QUANTIZE, DEQUANTIZE, "DynamicQuantizeLinear")
        is_read = any(reader.op_type not in ("Shape", "Size") for reader in readers)
        if name in read_inside:
            is_wanted = not is_conversion and (is_read or name in tensors.outputs)
        else:
            is_wanted = bool(readers) or name in tensors.outputs
        if is_wanted and (name in tensors.values or name not in tensors.computed):
            names.append(name)
    return names


def _dtype_of(name: str, tensors: FileTensors) -> str:
    is_weight = name not in tensors.values and tensors.producers[name].op_type == DEQUANTIZE
    return tensors.graph.stored_dtypes.get(name, "float32") if is_weight else tensors.dtype(name)


def _rounded(values: Array, dtype: str) -> Array:
    """Convert to the file's dtype. A mask beyond float16's range becomes its largest value."""
    if dtype == "float16":
        values = clipped_to_float16(values)
    return np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(element_type(dtype)))


def _add_input(graph: onnx.GraphProto, name: str, values: Array) -> Arrays:
    """Declare an input, and return what to feed. A dtype that NumPy lacks is cast from float32."""
    kind = element_type(values.dtype.name)
    if plain_dtype(kind) is None:
        graph.node.append(helper.make_node("Cast", [name + _AS_FLOAT], [name], to=kind))
        return _add_input(graph, name + _AS_FLOAT, values.astype(np.float32))
    graph.input.append(helper.make_tensor_value_info(name, kind, values.shape))
    return {name: values}


def _add_output(graph: onnx.GraphProto, name: str, dtype: str) -> str:
    """Declare an output, and return its name. A dtype that NumPy lacks is cast to float32."""
    if plain_dtype(element_type(dtype)) is None:
        cast = helper.make_node("Cast", [name], [name + _AS_FLOAT], to=onnx.TensorProto.FLOAT)
        graph.node.append(cast)
        return _add_output(graph, name + _AS_FLOAT, "float32")
    graph.output.append(helper.make_tensor_value_info(name, element_type(dtype), None))
    return name
