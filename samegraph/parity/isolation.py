"""Splits a graph into unconnected nodes, so that no node's error reaches another."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.flow import differentiable_inputs, downstream
from samegraph.graph.model import Array, Arrays, Graph, Node, TensorType
from samegraph.parity.nondifferentiable import off_nondifferentiable_points
from samegraph.parity.repeated_nodes import checked_types, cropped

# Marks the names that this module adds to a graph.
_MARK = "#"
LOSS_NODE = f"{_MARK}loss"
"""The name of the nodes that `with_cotangents` adds."""
# Limit the size of each graph of isolated nodes. Compilers slow down on huge graphs, and every node
# gets its own copy of its inputs, so a tensor is held several times.
_MAX_NODES, _MAX_ELEMENTS = 400, 30_000_000
_CheckedTypes = dict[str, list[TensorType]]
"""By a node's output, the types at which to check the node: its inputs', then its outputs'."""


def isolated_nodes(
    graph: Graph, operands: Iterator[list[Array]], seed: int
) -> Iterator[tuple[Graph, Arrays]]:
    """Yield graphs of unconnected nodes, each graph with the inputs to feed it.

    `operands` gives the inputs that each node has in the connected graph, node after node.
    For training, activations become parameters, and the loss is the sum of each output times a
    random tensor (its cotangent). Any runner can then give the gradients of hundreds of nodes at
    once.
    """
    floats = (name for name in graph.model_inputs if graph.types[name].is_float)
    varying = downstream(graph, [*graph.parameters, *floats]) if graph.training else set()
    # The second number separates this random stream from those of the other checks.
    random = np.random.default_rng([seed, 2])
    checked = checked_types(graph)
    for nodes in _chunks(graph, checked):
        isolated, inputs = _isolate(graph, nodes, checked, operands, varying)
        if graph.training and isolated.parameters:
            isolated = with_cotangents(isolated)
            for name in isolated.targets:
                inputs[name] = random_cotangent(isolated.types[name], random)
        yield isolated, inputs


def _chunks(graph: Graph, checked: _CheckedTypes) -> Iterator[list[Node]]:
    """Split the nodes into consecutive chunks, each small enough for one graph."""
    chunk: list[Node] = []
    held = 0
    for node in graph.nodes:
        size = sum(kind.size for kind in checked[node.output])
        if chunk and (len(chunk) == _MAX_NODES or held + size > _MAX_ELEMENTS):
            yield chunk
            chunk, held = [], 0
        chunk.append(node)
        held += size
    yield chunk


def _isolate(
    graph: Graph,
    chunk: Sequence[Node],
    checked: _CheckedTypes,
    operands: Iterator[list[Array]],
    varying: set[str],
) -> tuple[Graph, Arrays]:
    """A graph in which each node has its own copy of its inputs, and the values to feed.

    `varying` names the tensors that have a gradient. Their copies become parameters.
    """
    nodes, parameters = [], []
    types: dict[str, TensorType] = {}
    buffers: list[str] = []
    inputs: Arrays = {}
    weights: Arrays = {}
    for index, node in enumerate(chunk):
        leaves = tuple(f"{name}{_MARK}{index}.{slot}" for slot, name in enumerate(node.inputs))
        trained = varying.intersection(differentiable_inputs(graph, node))
        types |= dict(zip((*leaves, *node.outputs), checked[node.output], strict=True))
        moved = off_nondifferentiable_points(
            node, [*map(cropped, next(operands), checked[node.output])]
        )
        for name, leaf, value in zip(node.inputs, leaves, moved, strict=True):
            (weights if name in trained or name in graph.weights else inputs)[leaf] = value
            if name in trained:
                parameters.append(leaf)
        # Batch norm's last two inputs are its running mean and variance.
        if node.op == "BatchNormalization":
            buffers += leaves[3:]
        nodes.append(replace(node, inputs=leaves))
    outputs = tuple(name for node in nodes for name in node.outputs)
    isolated = Graph(tuple(nodes), types, tuple(inputs), outputs, weights)
    return replace(isolated, parameters=tuple(parameters), buffers=tuple(buffers)), inputs


def cotangent_name(output: str) -> str:
    """The name of the input that supplies the loss's gradient with respect to this output."""
    return f"{output}{_MARK}cotangent"


def random_cotangent(kind: TensorType, random: np.random.Generator) -> Array:
    """Draw the loss's gradient with respect to an output of this type."""
    return np.asarray(random.standard_normal(kind.shape, "f"), kind.dtype)


def with_cotangents(graph: Graph) -> Graph:
    """Add a loss that is the sum of each output times a new input, its cotangent.

    The loss's gradient at an output is then that input. Outputs that depend on no parameter are
    left out.
    """
    builder = GraphBuilder(graph.types)
    builder.node_name = builder.stem = LOSS_NODE
    varying = downstream(graph, graph.parameters)
    names = [name for name in graph.outputs if name in varying]
    terms = []
    for name in names:
        output = builder.leaf(name, graph.types[name])
        cotangent = builder.leaf(cotangent_name(name), graph.types[name])
        terms.append((output * cotangent).reduce("ReduceSum", range(output.rank), keepdims=False))
    total = reduce(operator.add, (term.cast(terms[0].dtype) for term in terms))
    added = builder.build([total])
    targets = tuple(map(cotangent_name, names))
    return replace(
        graph,
        nodes=(*graph.nodes, *added.nodes),
        types=graph.types | added.types,
        inputs=graph.inputs + targets,
        outputs=(*graph.outputs, total.name),
        loss=total.name,
        targets=targets,
    )
