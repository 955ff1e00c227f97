"""Reads an ONNX file's nodes, one by one, into canonical nodes."""

import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import onnx
from onnx import helper

from samegraph.errors import BadModel, Unsupported, summary
from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.model import LARGE_WEIGHTS, Array, Arrays, Graph
from samegraph.graph.store import moved_to_disk, release_pages
from samegraph.onnx_io.baked_batch import baked_batch_message, has_declared_sizes
from samegraph.onnx_io.file import (
    OnnxFile,
    all_graphs,
    has_quantised_operators,
    inputs_of,
    needed_nodes,
    node_name,
    stored_precision,
    subgraphs_of,
    weight_counts,
)
from samegraph.onnx_io.functions import inlined
from samegraph.onnx_io.inputs import Inputs
from samegraph.onnx_io.numbers import as_written
from samegraph.onnx_io.old_opsets import upgrade
from samegraph.onnx_io.operators.table import READERS, Readers
from samegraph.onnx_io.stored_types import HALF_DTYPES, INTEGER_RANGES, StoredTypes, dtype_name

NEWEST_OPSET = 29
# The endings of the names of operators whose stored inputs are weights, even if they are scalars.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "Normalization")
# Frameworks take minutes to compile a longer graph.
_MAX_UNROLLED_NODES = 20_000


def operator_of(node: onnx.NodeProto) -> str:
    """The node's key in `READERS`."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


@dataclass(frozen=True)
class _Scope:
    """The main graph, or one run of a subgraph."""

    tensors: MutableMapping[str, Any]
    """Each tensor or sequence that its nodes may read, by its name in the file."""
    needed: set[str]
    """The names that its nodes read, and its outputs."""
    is_main: bool = False


class Importer:
    """Reads the nodes that a file's outputs depend on into a `GraphBuilder`.

    `read_onnx` describes the arguments.
    """

    def __init__(
        self,
        file: OnnxFile,
        inputs: Inputs,
        trained: Collection[str] | None = None,
        known: Arrays | None = None,
        is_quantised: bool = False,
        readers: Readers = READERS,
    ) -> None:
        if file.opset > NEWEST_OPSET:
            raise Unsupported(f"opset {file.opset} is newer than {NEWEST_OPSET}")
        proto = self._proto = inlined(file.model)
        if proto.sparse_initializer:
            raise Unsupported("sparse tensors are not supported")
        self._file, self._inputs, self._trained, self._readers = file, inputs, trained, readers
        # A module's export has `trained`. Its half-precision parts are left for PyTorch to run.
        held = set(HALF_DTYPES if trained is None else ())
        if trained is None and (is_quantised or has_quantised_operators(file.model)):
            held.update(INTEGER_RANGES)
        self._types = StoredTypes(file.path, held)
        self.nodes = needed_nodes(proto)
        """The main graph's nodes, in the order in which to read them."""
        self.tensors: dict[str, Any] = {}
        """The main graph's tensors that have been read so far."""
        self._main = _Scope(self.tensors, _needed_names(proto, self.nodes), is_main=True)
        made = (name for node in self.nodes for name in node.output)
        self.builder = GraphBuilder([*self._main.needed, *inputs.types, *made])
        # Quantised and half-precision weights are expanded to float32, which may not fit in memory.
        if sum(weight_counts(file)) >= LARGE_WEIGHTS and stored_precision(file):
            self.builder.store = moved_to_disk
        for name, kind in inputs.types.items():
            self.builder.node_name = self.builder.stem = name
            leaf = self.builder.leaf(name, kind)
            leaf.known = None if kind.is_float else (known or {}).get(name)
            self.tensors[name] = self._types.input(leaf)
        graphs = list(all_graphs(proto))
        layers = (x for graph in graphs for x in graph.node if x.op_type.endswith(_WEIGHTED))
        self._weighted = {name for node in layers for name in node.input}
        # Some exporters, such as Paddle's, keep all weights in Constant nodes. In other files,
        # those nodes hold what is not to be trained.
        stored = (tensor for graph in graphs for tensor in graph.initializer)
        self._trains_constants = trained is None and not any(map(_may_be_weight, stored))
        self._parameters: set[str] = set()
        self._weights: dict[tuple[int, str], Tensor] = {}
        """The stored tensors, by the `id` of the message that holds them and by name."""
        self._bodies: dict[int, tuple[onnx.GraphProto, list[onnx.NodeProto]]] = {}
        """The nodes of each subgraph, by its `id`. Holding them keeps all these ids unique."""
        self._add_initializers(proto, self._main)
        # An Identity of one of these parameters becomes a separate parameter. PyTorch's older
        # exporter stores equal weights once, and makes the duplicates with Identity nodes.
        self._copied = set(self._parameters) if trained is None else set()
        # The tensors whose values are written in the file.
        self._literal = {tensor.name for tensor in proto.initializer}
        self._literal |= {node.output[0] for node in self.nodes if node.op_type == "Constant"}
        self._baked_batch: str | None = None
        self._unrolled = 0
        self.nodes_read = 0
        """The number of nodes that have been read, with those of subgraphs."""

    def read(self, node: onnx.NodeProto) -> None:
        """Read a node of the main graph. Raises `Unsupported`, or `BadModel` if it is invalid."""
        if subgraphs_of(node) and stored_precision(self._file) not in (None, "fp64"):
            cause = "control flow in a quantised or half-precision file is not supported"
            raise Unsupported(f"node {node_name(node)} ({node.op_type}): {cause}")
        try:
            self._read(node, self._main)
        except BadModel as error:
            raise BadModel(self._baked_batch or str(error)) from error

    def graph(self, bare: Graph) -> Graph:
        """Add the nodes that have been read to `bare`, a graph with only inputs and outputs."""
        if self._baked_batch and not has_declared_sizes(self._proto, self.tensors):
            raise BadModel(self._baked_batch)
        outputs = []
        producers = {name: node for node in self.nodes for name in node.output}
        for name in bare.outputs:
            if name not in producers:
                raise Unsupported(f"its output {name} is not computed by any node")
            if not isinstance(self.tensors[name], Tensor):
                raise Unsupported(f"its output {name} is a sequence")
            self.builder.node_name = node_name(producers[name])
            outputs.append(self.builder.named(self.tensors[name], name))
        subgraph = self.builder.build(outputs)
        graph = replace(
            bare,
            nodes=tuple(subgraph.nodes),
            types=bare.types | subgraph.types,
            weights=subgraph.weights,
            parameters=tuple(name for name in subgraph.weights if name in self._parameters),
            assumed_values={k: tuple(map(int, x.flat)) for k, x in self.builder.assumed.items()},
        )
        if not (stored_dtypes := self._types.of_file(self.tensors)):
            return graph
        # Count the dequantised weights as the parameters.
        parameters = tuple(x for x in subgraph.weights if x not in subgraph.constants)
        return replace(graph, parameters=parameters, stored_dtypes=stored_dtypes)

    def _add_initializers(self, graph: onnx.GraphProto, scope: _Scope) -> None:
        for tensor in graph.initializer:
            if tensor.name in scope.needed:
                scope.tensors[tensor.name] = self._stored(tensor.name, tensor, graph, scope)

    def _stored(self, name: str, tensor: onnx.TensorProto, owner: Any, scope: _Scope) -> Tensor:
        """The tensor that `owner`, a graph or a node, stores. A loop's steps share it."""
        if (id(owner), name) not in self._weights:
            array = self._types.array(tensor)
            own_name = name if scope.is_main else self.builder.fresh_name(name)
            if is_trained := self._is_trained(name, array):
                self._parameters.add(own_name)
            weight = self.builder.weight(own_name, array, is_constant=not is_trained)
            weight.stored_dtype = dtype_name(tensor.data_type)
            self._weights[id(owner), name] = weight
        return self._weights[id(owner), name]

    def _is_trained(self, name: str, array: Array) -> bool:
        if self._trained is not None:
            return name in self._trained
        is_weight = array.dtype.kind == "f" and (array.size > 1 or name in self._weighted)
        # Hugely negative values mark a stored attention mask.
        is_trained = bool(is_weight and array.size and float(array.min()) > -1e30)
        release_pages([array])
        return is_trained

    def _holds_a_weight(self, constant: onnx.NodeProto) -> bool:
        name, value = constant.output[0], constant.attribute[0]
        is_output = any(each.name == name for each in self._proto.output)
        if is_output or not (self._trains_constants and value.HasField("t")):
            return False
        return self._is_trained(name, self._types.array(value.t))

    def _read(self, node: onnx.NodeProto, scope: _Scope) -> None:
        where = f"node {node_name(node)} ({node.op_type})"
        self.builder.node_name = node_name(node)
        stem = self.builder.stem = next(filter(None, node.output))
        try:
            results = self._results(node, scope)
            given = (
                x for x, result in zip(node.output, results, strict=False) if result is not None
            )
            if unmade := scope.needed.intersection(node.output).difference(given):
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
            is_new = isinstance(tensor, Tensor) and tensor.name.startswith(f"{stem}~")
            if output and is_new and tensor.producer and scope.is_main:
                tensor.name = output
            scope.tensors[output] = tensor
        self.nodes_read += 1

    def _results(self, node: onnx.NodeProto, scope: _Scope) -> list[Any]:
        """Build the node's outputs. The list may be shorter than the node's."""
        if operator_of(node) not in READERS:
            raise Unsupported(f"samegraph does not support {operator_of(node)}")
        if node.op_type == "Constant" and self._holds_a_weight(node):
            return [self._stored(node.output[0], node.attribute[0].t, node, scope)]
        operands = [scope.tensors[name] if name else None for name in node.input]
        while operands and operands[-1] is None:
            operands.pop()
        if node.op_type == "Identity" and node.input[0] in self._copied and scope.is_main:
            copy = self.builder.fresh_name(node.output[0])
            self._parameters.add(copy)
            made = self.builder.weight(copy, scope.tensors[node.input[0]].static(), False)
        else:
            if node.op_type == "Reshape" and self._literal.intersection(node.input[1:]):
                x, shape = (scope.tensors[name] for name in node.input)
                message = baked_batch_message(node_name(node), x, shape, self._inputs)
                self._baked_batch = self._baked_batch or message
            made = self._types.cast(node, operands) or self._call(node, operands, scope)
        results = [made] if isinstance(made, Tensor) else made
        self._types.infer(node, operands, results)
        release_pages(each.value for each in operands if isinstance(each, Tensor))
        return results

    def _call(self, node: onnx.NodeProto, operands: list[Any], scope: _Scope) -> Any:
        """Call the operator's reader (see `operators/table.py`) on the operands and attributes."""
        reader, opset = self._readers[operator_of(node)], self._file.opset
        values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        attributes = {name: self._plain(value, scope) for name, value in values.items()}
        if opset < 7:
            upgrade(node.op_type, opset, operands, attributes)
        accepted, takes_any = _keywords(reader)
        if not takes_any and (unknown := set(attributes) - accepted):
            raise Unsupported(f"its attribute {min(unknown)} is not supported")
        count = len(node.output)
        if node.op_type in ("LSTM", "MaxPool"):  # their last outputs are computed only if read
            count = max(n + 1 for n, name in enumerate(node.output) if name in scope.needed)
        context = {"opset": opset, "builder": self.builder, "output_count": count}
        return reader(*operands, **attributes | {k: context[k] for k in accepted & set(context)})

    def _plain(self, value: Any, scope: _Scope) -> Any:
        """An attribute's value as a reader takes it."""
        if isinstance(value, onnx.TensorProto):
            return self._types.array(value)
        if isinstance(value, onnx.GraphProto):
            return partial(self._read_subgraph, value, scope)
        if isinstance(value, list):
            return tuple(self._plain(item, scope) for item in value)
        if isinstance(value, bytes):
            return value.decode()
        return as_written(value) if isinstance(value, float) else value

    def _read_subgraph(self, body: onnx.GraphProto, outer: _Scope, *given: Any) -> list[Any]:
        """Read a branch, or one step of a loop, and return its outputs."""
        if id(body) not in self._bodies:
            self._bodies[id(body)] = body, needed_nodes(body, outer.tensors)
        _, nodes = self._bodies[id(body)]
        self._unrolled += len(nodes) + 1
        if self._unrolled > _MAX_UNROLLED_NODES:
            raise Unsupported(f"unrolled, it has more than {_MAX_UNROLLED_NODES:,} nodes")
        own = dict(zip((value.name for value in body.input), given, strict=True))
        scope = _Scope(ChainMap(own, outer.tensors), _needed_names(body, nodes))
        self._add_initializers(body, scope)
        names = self.builder.node_name, self.builder.stem
        for node in nodes:
            self._read(node, scope)
        self.builder.node_name, self.builder.stem = names
        return [scope.tensors[value.name] for value in body.output]


def _needed_names(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> set[str]:
    return {value.name for value in graph.output}.union(*map(inputs_of, nodes))


def _may_be_weight(tensor: onnx.TensorProto) -> bool:
    """Whether a stored tensor is neither a scalar nor made of indices."""
    return math.prod(tensor.dims) > 1 and dtype_name(tensor.data_type) not in ("int32", "int64")


@cache
def _keywords(reader: Callable[..., Any]) -> tuple[set[str], bool]:
    """Return the reader's keyword-only parameters, and whether it also takes `**kwargs`."""
    parameters = inspect.signature(reader).parameters.values()
    names = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    return names, any(each.kind is each.VAR_KEYWORD for each in parameters)
