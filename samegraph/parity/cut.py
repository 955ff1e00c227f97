"""Cuts a graph into its nodes, so that no node's error reaches another."""

from dataclasses import replace

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph, Node, TensorType

_MARK = "#"


def original_name(name: str) -> str:
    return name.rsplit(_MARK, 1)[0]


def cut_apart(graph: Graph, values: Arrays, seed: int) -> tuple[Graph, Arrays]:
    """One graph of unconnected nodes, each reading the given values, and the inputs to feed it.

    For training, activations become parameters and the loss is the sum of each output times a
    random cotangent. Any runner can then give every node's gradients, in one compilation.
    """
    nodes, types = [], {}
    inputs: Arrays = {}
    weights: Arrays = {}
    parameters, buffers = [], []
    for index, node in enumerate(graph.nodes):
        operands = []
        for position, name in enumerate(node.inputs):
            leaf = f"{name}{_MARK}{index}.{position}"
            operands.append(leaf)
            kind = types[leaf] = graph.types[name]
            is_weight = name in graph.weights
            value = graph.weights[name] if is_weight else values[name].astype(kind.dtype)
            if node.op == "MaxPool":
                value = _without_ties(value)
            if name in graph.parameters or (graph.training and kind.is_float and not is_weight):
                parameters.append(leaf)
                is_weight = True
            elif name in graph.buffers:
                buffers.append(leaf)
            (weights if is_weight else inputs)[leaf] = value
        nodes.append(replace(node, inputs=tuple(operands)))
        types[node.output] = graph.types[node.output]
    outputs = tuple(node.output for node in nodes)
    cut = Graph(
        tuple(nodes), types, tuple(inputs), outputs, weights, tuple(parameters), tuple(buffers)
    )
    if not graph.training:
        return cut, inputs
    random = np.random.default_rng([seed, 2])
    cotangents = {name: random.standard_normal(types[name].shape, np.float32) for name in outputs}
    cut = with_cotangents(cut)
    return cut, inputs | {cotangent_name(name): array for name, array in cotangents.items()}


def cotangent_name(output: str) -> str:
    return f"{output}{_MARK}cotangent"


def with_cotangents(graph: Graph) -> Graph:
    """Add a loss whose gradient at each output is a new input of that output's shape."""
    nodes, types = list(graph.nodes), dict(graph.types)

    def add(op: str, output: str, kind: TensorType, *operands: str) -> str:
        nodes.append(Node(output, op, operands, output))
        types[output] = kind
        return output

    total, scalar = None, TensorType(())
    for name in graph.outputs:
        types[cotangent_name(name)] = types[name]
        product = add("Mul", f"{name}{_MARK}product", types[name], name, cotangent_name(name))
        term = add("ReduceSum", f"{name}{_MARK}term", scalar, product)
        total = add("Add", f"{name}{_MARK}total", scalar, total, term) if total else term
    return replace(
        graph,
        nodes=tuple(nodes),
        types=types,
        inputs=graph.inputs + tuple(map(cotangent_name, graph.outputs)),
        outputs=(*graph.outputs, str(total)),
        loss=total,
    )


def _without_ties(images: Array) -> Array:
    """Each plane's ranks, centred on zero.

    After a ReLU many values tie, and a pool may send the gradient to whichever it likes.
    """
    planes = images.reshape(*images.shape[:2], -1)
    ranks = planes.argsort(kind="stable").argsort() / planes.shape[-1] - 0.5
    return np.asarray(ranks, images.dtype).reshape(images.shape)
