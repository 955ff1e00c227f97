"""Cuts a graph into its nodes, so that no node's error reaches another."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.flow import differentiable_inputs, downstream
from samegraph.graph.model import Arrays, Graph, Node, TensorType
from samegraph.parity.nondifferentiable import off_nondifferentiable_points
from samegraph.parity.repeated_nodes import checked_types, corner

_MARK = "#"
LOSS_NODE = f"{_MARK}loss"
"""The name of the nodes that `with_cotangents` adds."""
# Compilers slow down on huge graphs, and a cut holds all its tensors several times over.
_MOST_NODES, _MOST_ELEMENTS = 400, 30_000_000
_Sized = dict[str, list[TensorType]]


def original_name(name: str) -> str:
    return name.rsplit(_MARK, 1)[0]


def isolated_nodes(graph: Graph, values: Arrays, seed: int) -> Iterator[tuple[Graph, Arrays]]:
    """Graphs of unconnected nodes, each reading the given values, and the inputs to feed them.

    For training, activations become parameters and the loss is the sum of each output times a
    random cotangent. Any runner can then give the gradients of hundreds of nodes at once.
    """
    floats = (name for name in graph.model_inputs if graph.types[name].is_float)
    varying = downstream(graph, [*graph.parameters, *floats]) if graph.training else set()
    random = np.random.default_rng([seed, 2])
    sized = checked_types(graph)
    for nodes in _shares(graph, sized):
        cut, inputs = _cut(graph, nodes, sized, values, varying)
        if graph.training and cut.parameters:
            cut = with_cotangents(cut)
            for name in cut.targets:
                inputs[name] = np.asarray(random.standard_normal(cut.types[name].shape, np.float32))
        yield cut, inputs


def _shares(graph: Graph, sized: _Sized) -> Iterator[list[Node]]:
    share: list[Node] = []
    held = 0
    for node in graph.nodes:
        size = sum(kind.size for kind in sized[node.output])
        if share and (len(share) == _MOST_NODES or held + size > _MOST_ELEMENTS):
            yield share
            share, held = [], 0
        share.append(node)
        held += size
    yield share


def _cut(
    graph: Graph, share: Sequence[Node], sized: _Sized, values: Arrays, varying: set[str]
) -> tuple[Graph, Arrays]:
    nodes, parameters = [], []
    types: dict[str, TensorType] = {}
    buffers: list[str] = []
    inputs: Arrays = {}
    weights: Arrays = {}
    for index, node in enumerate(share):
        leaves = tuple(f"{name}{_MARK}{index}.{place}" for place, name in enumerate(node.inputs))
        trained = varying.intersection(differentiable_inputs(graph, node))
        types |= dict(zip((*leaves, *node.outputs), sized[node.output], strict=True))
        whole = [graph.weights[x] if x in graph.weights else values[x] for x in node.inputs]
        moved = off_nondifferentiable_points(node, list(map(corner, whole, sized[node.output])))
        for name, leaf, value in zip(node.inputs, leaves, moved, strict=True):
            (weights if name in trained or name in graph.weights else inputs)[leaf] = value
            if name in trained:
                parameters.append(leaf)
        buffers += leaves[3:] if node.op == "BatchNormalization" else ()
        nodes.append(replace(node, inputs=leaves))
    outputs = tuple(name for node in nodes for name in node.outputs)
    state = tuple(parameters), tuple(buffers)
    return Graph(tuple(nodes), types, tuple(inputs), outputs, weights, *state), inputs


def cotangent_name(output: str) -> str:
    return f"{output}{_MARK}cotangent"


def with_cotangents(graph: Graph) -> Graph:
    """Add a loss whose gradient at each output that has one is a new input of that shape."""
    builder, varying = GraphBuilder(graph.types), downstream(graph, graph.parameters)
    builder.node_name = builder.stem = LOSS_NODE
    names, terms = [name for name in graph.outputs if name in varying], []
    for name in names:
        output, cotangent = (
            builder.leaf(x, graph.types[name]) for x in (name, cotangent_name(name))
        )
        terms.append((output * cotangent).reduce("ReduceSum", range(output.rank), keepdims=False))
    total = reduce(operator.add, terms)
    drawing, targets = builder.draw([total]), tuple(map(cotangent_name, names))
    return replace(
        graph,
        nodes=(*graph.nodes, *drawing.nodes),
        types=graph.types | drawing.types,
        inputs=graph.inputs + targets,
        outputs=(*graph.outputs, total.name),
        loss=total.name,
        targets=targets,
    )
