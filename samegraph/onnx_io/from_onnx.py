"""Reads an ONNX file into the canonical training graph, at fixed input shapes."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from samegraph.errors import BadModel, Unsupported, summary
from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.loss import with_loss
from samegraph.graph.model import Graph
from samegraph.graph.passes.modes import for_inference
from samegraph.onnx_io.file import (
    OnnxFile,
    has_quantised_operators,
    node_name,
    open_onnx,
    subgraphs_of,
    topologically_sorted,
)
from samegraph.onnx_io.functions import inlined
from samegraph.onnx_io.inputs import Inputs, ShapeRequest, declared_inputs, index_ranges, resolve
from samegraph.onnx_io.numbers import as_written
from samegraph.onnx_io.operators.table import READERS
from samegraph.onnx_io.stored_types import HALF_DTYPES, INTEGER_RANGES, StoredTypes, dtype_name
from samegraph.onnx_io.support import check_types

NEWEST_OPSET = 29
# The endings of the names of operators whose stored inputs are weights, even if they are scalars.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "Normalization")


def read_onnx(
    file: OnnxFile,
    inputs: Inputs,
    trained: Collection[str] | None = None,
    loss: str | None = None,
    is_quantised: bool = False,
) -> Graph:
    """Import a file as a canonical training graph. Raises `BadModel` if the file is invalid.

    If the file cannot be expressed in canonical operators, the graph has an `unsupported_reason`.
    `trained` names the parameters. By default they are the stored float tensors, except for
    attention masks and for scalars that are not a layer's weight. `loss` is a key of
    `graph.loss.LOSSES`, and by default is guessed from the outputs.

    A quantised or half-precision file gives an inference graph with `stored_dtypes`. Set
    `is_quantised` for a part of a quantised file, which may have no quantised operator itself.
    """
    proto = file.model.graph
    integers = [name for name, kind in inputs.types.items() if not kind.is_float]
    outputs = dict.fromkeys(value.name for value in proto.output if _is_tensor(value))
    ranges = index_ranges(proto, integers)
    bare = Graph((), inputs.types, tuple(inputs.types), tuple(outputs), ranges=ranges)
    if not outputs:
        raise BadModel(f"{file.path}: none of its outputs is a tensor")
    held: set[str] = set()
    # A module's export has `trained`. Its half-precision parts are left for PyTorch to run.
    if trained is None:
        held.update(HALF_DTYPES)
        if is_quantised or has_quantised_operators(file.model):
            held.update(INTEGER_RANGES)
    try:
        graph = _Importer(file, inputs, trained, StoredTypes(file.path, held)).graph(bare)
        return for_inference(graph) if graph.stored_dtypes else with_loss(graph, loss)
    except Unsupported as error:
        return replace(bare, unsupported_reason=str(error))
    except BadModel as error:
        raise BadModel(f"{file.path.name}: {error}") from error


def read_at_batch(path: Path, batch_size: int | None, loss: str | None = None) -> Graph:
    """Open and import a file at one batch size, with default sizes for other free dimensions."""
    file = open_onnx(path)
    inputs = resolve(declared_inputs(file.model.graph), ShapeRequest(batch_size))
    return read_onnx(file, inputs, loss=loss)


def _is_tensor(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") in ("tensor_type", None)


def _operator(node: onnx.NodeProto) -> str:
    """The node's key in `READERS`."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


class _Importer:
    """Reads the nodes that a file's outputs depend on into a `GraphBuilder`."""

    def __init__(
        self, file: OnnxFile, inputs: Inputs, trained: Collection[str] | None, types: StoredTypes
    ) -> None:
        self._file, self._inputs, self._types = file, inputs, types
        proto = self._proto = inlined(file.model)
        self._needed = {value.name for value in proto.output}
        self._nodes: list[onnx.NodeProto] = []
        # With control flow, keep every node, since a subgraph may read any tensor.
        has_control_flow = any(map(subgraphs_of, proto.node))
        for node in reversed(topologically_sorted(proto)):
            if has_control_flow or self._needed.intersection(node.output):
                self._needed.update(filter(None, node.input))
                self._nodes.append(node)
        self._nodes.reverse()
        self._refuse_missing_operators()
        stored = [tensor for tensor in proto.initializer if tensor.name in self._needed]
        made = (name for node in self._nodes for name in node.output)
        self._builder = GraphBuilder([*self._needed, *inputs.types, *made])
        self._tensors = {x: self._builder.leaf(x, kind) for x, kind in inputs.types.items()}
        for name, leaf in self._tensors.items():
            self._builder.node_name = self._builder.stem = name
            self._tensors[name] = types.input(leaf)
        weighted = {x for n in self._nodes if n.op_type.endswith(_WEIGHTED) for x in n.input}
        for tensor in stored:
            name, array = tensor.name, types.array(tensor)
            is_weight = array.dtype.kind == "f" and (array.size > 1 or name in weighted)
            is_trained = is_weight and _is_moderate(array) if trained is None else name in trained
            self._tensors[name] = self._builder.weight(name, array, is_constant=not is_trained)
            self._tensors[name].stored_dtype = dtype_name(tensor.data_type)
        self._stored = {tensor.name for tensor in stored}
        self._parameters = {name for name in self._stored if not self._tensors[name].is_constant}
        # An Identity of one of these parameters becomes a separate parameter. PyTorch's older
        # exporter stores equal weights once, and makes the duplicates with Identity nodes.
        self._copied = set(self._parameters) if trained is None else set()
        # The tensors whose values are written in the file.
        self._literal = self._stored | {n.output[0] for n in self._nodes if n.op_type == "Constant"}
        self._baked_batch: str | None = None
        """The message about a Reshape with a hard-coded batch size, if one has been seen."""

    def _refuse_missing_operators(self) -> None:
        if self._file.opset > NEWEST_OPSET:
            raise Unsupported(f"opset {self._file.opset} is newer than {NEWEST_OPSET}")
        if self._proto.sparse_initializer or not all(map(_is_tensor, self._proto.output)):
            raise Unsupported("sparse tensors, sequences and maps are not supported")
        if missing := sorted(set(map(_operator, self._nodes)) - set(READERS)):
            raise Unsupported(f"samegraph does not support {', '.join(missing)}")

    def graph(self, bare: Graph) -> Graph:
        """Read the nodes, and add them to `bare`, a graph with only the inputs and outputs."""
        try:
            for node in self._nodes:
                self._read(node)
            self._check_output_batches()
        except BadModel as error:
            raise BadModel(self._baked_batch or str(error)) from error
        outputs = []
        producers = {name: node for node in self._nodes for name in node.output}
        for name in bare.outputs:
            if name in self._inputs.types or name in self._stored:
                raise Unsupported(f"its output {name} is not computed by any node")
            if not isinstance(self._tensors[name], Tensor):
                raise Unsupported(f"its output {name} is a sequence")
            self._builder.node_name = node_name(producers[name])
            outputs.append(self._builder.named(self._tensors[name], name))
        subgraph = self._builder.build(outputs)
        graph = replace(
            bare,
            nodes=tuple(subgraph.nodes),
            types=bare.types | subgraph.types,
            weights=subgraph.weights,
            parameters=tuple(name for name in subgraph.weights if name in self._parameters),
        )
        if stored_dtypes := self._types.of_file(self._tensors):
            # Count the dequantised weights as the parameters.
            parameters = tuple(x for x in subgraph.weights if x not in subgraph.constants)
            graph = replace(graph, parameters=parameters, stored_dtypes=stored_dtypes)
        check_types(graph)
        return _with_buffers(graph, self._builder)

    def _read(self, node: onnx.NodeProto) -> None:
        name = self._builder.node_name = node_name(node)
        where = f"node {name} ({node.op_type})"
        self._builder.stem = next(filter(None, node.output))
        operands = [self._tensors[x] if x else None for x in node.input]
        while operands and operands[-1] is None:
            operands.pop()
        try:
            if node.op_type == "Reshape" and node.input[1] in self._literal:
                self._detect_baked_batch(name, *(self._tensors[x] for x in node.input))
            made = self._types.cast(node, operands)
            made = made or self._call(READERS[_operator(node)], node, operands)
            if node.op_type == "Identity" and node.input[0] in self._copied:
                copy = self._builder.fresh_name(node.output[0])
                made = self._builder.weight(copy, made.static(), is_constant=False)
                self._parameters.add(made.name)
            results = [made] if isinstance(made, Tensor) else made
            self._types.infer(node, operands, results)
            given = (
                x for x, result in zip(node.output, results, strict=False) if result is not None
            )
            if unmade := self._needed.intersection(node.output).difference(given):
                raise Unsupported(f"its output {min(unmade)} is not supported")
        except Unsupported as error:
            raise Unsupported(f"{where}: {error}") from error
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            # ONNX Runtime adds forms to its own operators, without a new opset.
            if node.domain == "com.microsoft":
                raise Unsupported(f"{where}: this form of it is not supported") from error
            if isinstance(error, BadModel):
                raise BadModel(f"{where}: {error}") from error
            raise BadModel(f"{where} is malformed: {summary(error)}") from error
        for output, tensor in zip(node.output, results, strict=False):
            # Give a tensor that this node computed the file's name, in place of the builder's
            # "stem~1". A tensor that the node only passed on keeps its name.
            is_new = isinstance(tensor, Tensor) and tensor.name.startswith(f"{self._builder.stem}~")
            if output and is_new and tensor.producer:
                tensor.name = output
            self._tensors[output] = tensor

    def _call(self, reader: Callable[..., Any], node: onnx.NodeProto, operands: list[Any]) -> Any:
        """Call the operator's reader (see `operators/table.py`) on the operands and attributes."""
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        accepted, takes_any = _keywords(reader)
        if not takes_any and (unknown := set(attributes) - accepted):
            raise Unsupported(f"its attribute {min(unknown)} is not supported")
        count = len(node.output)
        if node.op_type == "LSTM":  # its cell state is computed only if something reads it
            count = max(n + 1 for n, name in enumerate(node.output) if name in self._needed)
        context = {"opset": self._file.opset, "builder": self._builder, "output_count": count}
        return reader(*operands, **attributes | {k: context[k] for k in accepted & set(context)})

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return self._types.array(value)
            if isinstance(value, list):
                return tuple(map(plain, value))
            if isinstance(value, bytes):
                return value.decode()
            return as_written(value) if isinstance(value, float) else value

        return plain(helper.get_attribute_value(attribute))

    def _detect_baked_batch(self, node: str, x: Tensor, shape: Tensor) -> None:
        """Remember a Reshape with a hard-coded batch size, to explain a later failure.

        Such a Reshape may well succeed, and leave a later node to fail.
        """
        batch = self._inputs.batch_size
        # Take the first size of the new shape, or 0 if the shape is a scalar's.
        wanted = (*shape.ints(), 0)[0]
        is_suspect = x.value is None and x.shape[:1] == (batch,) and 0 < wanted != batch
        if is_suspect and self._inputs.has_free_batch and not self._baked_batch:
            self._baked_batch = (
                f"it declares a free batch size, but node {node} (Reshape) has {wanted} baked into"
                f" its shape {shape.ints()}; export it again, or give --batch-size {wanted}"
            )

    def _check_output_batches(self) -> None:
        """Raise `BadModel` if a hard-coded batch size gave an output's free axis the wrong size."""
        if not self._baked_batch:
            return
        given = _named_sizes(self._proto.input, self._tensors)
        made = _named_sizes(self._proto.output, self._tensors)
        if any(made.get(name, size) != size for name, size in given.items()):
            raise BadModel(self._baked_batch)


def _named_sizes(values: Any, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Map the names of these inputs' or outputs' free dimensions to their actual sizes."""
    return {
        dim.dim_param: size
        for value in values
        if isinstance(tensor := tensors.get(value.name), Tensor)
        for dim, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=False)
        if dim.dim_param
    }


@cache
def _keywords(reader: Callable[..., Any]) -> tuple[set[str], bool]:
    """Return the reader's keyword-only parameters, and whether it also takes `**kwargs`."""
    parameters = inspect.signature(reader).parameters.values()
    names = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    return names, any(each.kind is each.VAR_KEYWORD for each in parameters)


def _is_moderate(array: np.ndarray) -> bool:
    """Whether the array is free of hugely negative values, which mark a stored attention mask."""
    return bool(array.size and float(array.min()) > -1e30)


def _with_buffers(graph: Graph, builder: GraphBuilder) -> Graph:
    """Give each batch norm its own running statistics, and list them as the graph's buffers.

    An exporter may store equal statistics only once, but training must update them separately.
    """
    types, weights = dict(graph.types), dict(graph.weights)
    nodes = []
    claimed = {
        name
        for node in graph.nodes
        for name in (node.inputs[:3] if node.op == "BatchNormalization" else node.inputs)
    }
    buffers: list[str] = []
    for node in graph.nodes:
        if node.op == "BatchNormalization":
            for name in node.inputs[3:]:
                own = builder.fresh_name(name) if name in claimed else name
                types[own], weights[own] = types[name], weights[name]
                claimed.add(own)
                buffers.append(own)
            node = replace(node, inputs=(*node.inputs[:3], *buffers[-2:]))
        nodes.append(node)
    statistics = set(buffers)
    parameters = tuple(name for name in graph.parameters if name not in statistics)
    graph = replace(graph, nodes=tuple(nodes), types=types, weights=weights)
    return replace(graph, parameters=parameters, buffers=tuple(buffers))
