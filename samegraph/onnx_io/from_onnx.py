"""Reads an ONNX file into the canonical training graph, at fixed input shapes."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.loss import with_loss
from samegraph.graph.model import Arrays, Graph, TensorType
from samegraph.graph.passes.modes import for_inference
from samegraph.onnx_io.file import (
    OnnxFile,
    inputs_of,
    node_name,
    open_onnx,
    with_inner_nodes,
)
from samegraph.onnx_io.importer import Importer, operator_of
from samegraph.onnx_io.inputs import Inputs, ShapeRequest, declared_inputs, index_ranges, resolve
from samegraph.onnx_io.integers import with_wide_integers
from samegraph.onnx_io.operators.table import READERS, Readers
from samegraph.onnx_io.support import type_problems


def read_onnx(
    file: OnnxFile,
    inputs: Inputs,
    trained: Collection[str] | None = None,
    loss: str | None = None,
    is_quantised: bool = False,
    known: Arrays | None = None,
    readers: Readers = READERS,
) -> Graph:
    """Import a file as a canonical training graph. Raises `BadModel` if the file is invalid.

    If the file cannot be expressed in canonical operators, the graph has an `unsupported_reason`.
    `trained` names the parameters. By default they are the stored float tensors, except for
    attention masks and for scalars that are not a layer's weight. `loss` is a key of
    `graph.loss.LOSSES`, and by default is guessed from the outputs.

    `known` has the values of inputs that are the same in every call. Integers and booleans among
    them may decide a branch or a shape, and the graph is then right for those values only.

    A quantised or half-precision file gives an inference graph with `stored_dtypes`. Set
    `is_quantised` for a part of a quantised file, which may have no quantised operator itself.

    `readers` may have other readers for some of the operators.
    """
    bare = bare_graph(file, inputs)
    try:
        if not all(map(is_tensor, file.model.graph.output)):
            raise Unsupported("outputs that are sequences or maps are not supported")
        importer = Importer(file, inputs, trained, known, is_quantised, readers)
        if missing := sorted(set(map(operator_of, importer.nodes)) - set(READERS)):
            raise Unsupported(f"samegraph does not support {', '.join(missing)}")
        for node in importer.nodes:
            importer.read(node)
        graph = importer.graph(bare)
        if problem := next(type_problems(graph), None):
            raise Unsupported(f"node {problem[0].name}: {problem[1]}")
        graph = with_wide_integers(_with_buffers(graph, importer.builder))
        return for_inference(graph) if graph.stored_dtypes else with_loss(graph, loss)
    except Unsupported as error:
        return replace(bare, unsupported_reason=str(error))
    except BadModel as error:
        raise BadModel(f"{file.path.name}: {error}") from error


def bare_graph(file: OnnxFile, inputs: Inputs) -> Graph:
    """A graph with the file's inputs and the names of its outputs, but no nodes."""
    proto = file.model.graph
    outputs = dict.fromkeys(value.name for value in proto.output if is_tensor(value))
    if not outputs:
        raise BadModel(f"{file.path}: none of its outputs is a tensor")
    integers = [name for name, kind in inputs.types.items() if not kind.is_float]
    ranges = index_ranges(proto, integers)
    return Graph((), inputs.types, tuple(inputs.types), tuple(outputs), ranges=ranges)


def read_at_batch(path: Path, batch_size: int | None, loss: str | None = None) -> Graph:
    """Open and import a file at one batch size, with default sizes for other free dimensions."""
    file = open_onnx(path)
    inputs = resolve(declared_inputs(file.model.graph), ShapeRequest(batch_size))
    return read_onnx(file, inputs, loss=loss)


def read_for_batch(file: OnnxFile, batch: Arrays, is_quantised: bool = False) -> Graph:
    """Import a file for inference on these inputs, whose integers may decide shapes."""
    inputs = inputs_like(batch)
    return for_inference(read_onnx(file, inputs, is_quantised=is_quantised, known=batch))


def inputs_like(batch: Arrays) -> Inputs:
    """The fixed inputs that have these arrays' shapes and dtypes."""
    types = {name: TensorType(array.shape, array.dtype.name) for name, array in batch.items()}
    return Inputs(types, 1, has_free_batch=False)


@dataclass
class TrialImport:
    """How far a file can be imported. It names nodes of the main graph only."""

    nodes_read: int = 0
    unsupported: dict[str, str] = field(default_factory=dict)
    """The nodes that have no canonical form, each with the reason."""
    invalid: dict[str, str] = field(default_factory=dict)
    """The nodes that are malformed or whose operands do not fit, each with the error."""


def try_import(file: OnnxFile, inputs: Inputs, known: Arrays) -> TrialImport:
    """Import every node that can be, and skip those that depend on one that cannot."""
    importer = Importer(file, inputs, known=known)
    trial = TrialImport()
    outputs = [value.name for value in file.model.graph.output]
    owners: dict[str, str] = {}  # for each node, the node of the main graph that holds it
    for node in importer.nodes:
        name = node_name(node)
        owners |= dict.fromkeys(map(node_name, with_inner_nodes(node)), name)
        try:
            if all(operand in importer.tensors for operand in inputs_of(node)):
                importer.read(node)
                continue
        except Unsupported as error:
            trial.unsupported[name] = str(error)
        except BadModel as error:
            trial.invalid[name] = str(error)
        outputs += inputs_of(node)
    trial.nodes_read = importer.nodes_read
    made = {name for node in importer.nodes for name in node.output}
    kept = [x for x in outputs if x in made and isinstance(importer.tensors.get(x), Tensor)]
    try:
        graph = importer.graph(
            Graph((), inputs.types, tuple(inputs.types), (*dict.fromkeys(kept),))
        )
    except BadModel as error:  # its outputs show a batch size that is built in
        trial.invalid.setdefault(node_name(importer.nodes[-1]), str(error))
        return trial
    for canonical, reason in type_problems(graph):
        if canonical.name in owners:
            trial.unsupported.setdefault(owners[canonical.name], reason)
    return trial


def is_tensor(value: onnx.ValueInfoProto) -> bool:
    """Whether an output is a tensor, as opposed to a sequence or a map."""
    return value.type.WhichOneof("value") in ("tensor_type", None)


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
