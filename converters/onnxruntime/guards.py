"""Passes that work around the runtime's training bugs that involve several nodes."""

from collections import Counter
from dataclasses import replace

import numpy as np

from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.flow import differentiable_inputs, downstream
from samegraph.graph.model import Graph, Node

_NEVER_IN_PLACE = ("Conv", "Gemm", "MatMul")
_GIVE_EVERY_GRADIENT = ("BatchNormalization", "Concat", "LayerNormalization")


def with_own_outputs(graph: Graph) -> Graph:
    """Copies the outputs that nodes read too, which the runtime may leave in memory it frees."""
    at_risk = {name for node in graph.nodes for name in node.inputs}
    at_risk -= {node.output for node in graph.nodes if node.op in _NEVER_IN_PLACE}
    fresh_name = GraphBuilder(graph.types).fresh_name
    copies = {name: fresh_name(name) for name in graph.outputs if name in at_risk}
    nodes = (
        Node(copy, "Reshape", (name,), copy, {"shape": graph.types[name].shape})
        for name, copy in copies.items()
    )
    return replace(
        graph,
        nodes=(*graph.nodes, *nodes),
        types=graph.types | {copy: graph.types[name] for name, copy in copies.items()},
        outputs=tuple(copies.get(name, name) for name in graph.outputs),
    )


def without_constant_outputs(graph: Graph) -> Graph:
    """Make constant outputs depend on a parameter.

    The runtime would fold their nodes away, and then fail to find them.
    """
    varying = {*graph.inputs, *graph.state}
    for node in graph.nodes:
        varying.update(node.outputs if varying.intersection(node.inputs) else ())
    constant = [name for name in graph.outputs if name not in varying]
    if not constant:
        return graph
    builder = GraphBuilder(graph.types)
    builder.node_name = builder.stem = "unfolded"
    zero = _varying_zero(graph, builder)
    sums = {}
    for name in constant:
        x = builder.leaf(name, graph.types[name])
        sums[name] = x.apply("Or" if x.dtype == "bool" else "Add", zero.cast(x.dtype))
    added = builder.build([*sums.values()])
    return replace(
        graph,
        nodes=(*graph.nodes, *added.nodes),
        types=graph.types | added.types,
        weights=graph.weights | added.weights,
        outputs=tuple(sums[name].name if name in sums else name for name in graph.outputs),
    )


def without_stray_gradients(graph: Graph) -> Graph:
    """Some gradient kernels serve operands that need none, and two for one tensor are an error.

    Such operands get a zero added that depends on a parameter, so that their gradients are summed.
    """
    strays = _strays(graph)
    if not strays:
        return graph
    builder = GraphBuilder(graph.types)
    builder.node_name = builder.stem = "zero"
    zero = _varying_zero(graph, builder)
    added = builder.build([zero])
    nodes = added.nodes
    types = graph.types | added.types
    for node in graph.nodes:
        if node.op in _GIVE_EVERY_GRADIENT:
            sums = {x: builder.fresh_name(x) for x in node.inputs if x in strays}
            nodes += [Node(node.name, "Add", (x, zero.name), total) for x, total in sums.items()]
            types |= {total: types[x] for x, total in sums.items()}
            node = replace(node, inputs=tuple(sums.get(x, x) for x in node.inputs))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), types=types, weights=graph.weights | added.weights)


def _strays(graph: Graph) -> set[str]:
    """Find the operands that get a gradient twice without needing one.

    Any two of one type count, since the runtime merges tensors that are equal.
    """
    varying = downstream(graph, graph.parameters)
    fixed = [
        name
        for node in graph.nodes
        if node.op in _GIVE_EVERY_GRADIENT and node.output in varying
        for name in differentiable_inputs(graph, node)
        if name not in varying
    ]
    counts = Counter(graph.types[name] for name in fixed)
    return {name for name in fixed if counts[graph.types[name]] > 1}


def _varying_zero(graph: Graph, builder: GraphBuilder) -> Tensor:
    smallest = min(graph.parameters, key=lambda name: graph.types[name].size)
    values = builder.leaf(smallest, graph.types[smallest]).reshape(-1)
    zeros = builder.constant(np.zeros(values.shape, bool)).where(values, 0)
    return zeros.reduce("ReduceSum", [0], keepdims=False)
