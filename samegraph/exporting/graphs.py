"""Passes that prepare a graph for export, where one program serves inference and training."""

from dataclasses import replace

import numpy as np

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.layout import Layout, channels_last
from samegraph.graph.passes.modes import for_inference, pruned
from samegraph.graph.store import index_of


def without_loss(graph: Graph) -> Graph:
    """Remove the loss and its targets, but keep dropout and batch norm as they are in training."""
    graph = replace(graph, inputs=graph.model_inputs, outputs=graph.model_outputs)
    return pruned(replace(graph, loss=None, targets=()))


def marked_as_training(graph: Graph) -> Graph:
    """Name an output as the loss, so that a converter's passes do not fold the parameters."""
    return replace(graph, loss=graph.outputs[0])


def with_channels_last_inside(graph: Graph) -> tuple[Graph, Layout]:
    """Compute in NHWC, but keep the inputs' and outputs' axes. Also returns the weights' layout."""
    moved, layout = channels_last(graph)
    fresh_name = GraphBuilder(moved.types).fresh_name
    inner = {x: fresh_name(x) for x in (*graph.inputs, *graph.outputs) if x in layout.orders}
    types = moved.types | {new: moved.types[name] for name, new in inner.items()}
    types |= {name: graph.types[name] for name in inner}

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(inner.get(name, name) for name in names)

    nodes = []
    for node in moved.nodes:
        output, *extra = renamed(node.outputs)
        inputs = renamed(node.inputs)
        nodes.append(replace(node, inputs=inputs, output=output, extra_outputs=tuple(extra)))
    for name, new in inner.items():
        order = layout.orders[name]
        if name in graph.inputs:
            nodes.insert(0, Node(name, "Transpose", (name,), new, {"perm": order}))
        else:
            back = tuple(np.argsort(order).tolist())
            nodes.append(Node(name, "Transpose", (new,), name, {"perm": back}))
    of_weights = {name: order for name, order in layout.orders.items() if name in graph.weights}
    return replace(moved, nodes=tuple(nodes), types=types), Layout(of_weights)


def infer_alike(first: Graph, second: Graph) -> bool:
    """Whether two graphs compute each output by the same operators and weights in inference."""
    numbers: dict[object, int] = {}

    def number_of(expression: object) -> int:
        return numbers.setdefault(expression, len(numbers))

    def numbered_outputs(graph: Graph) -> dict[str, int]:
        known = {name: number_of(("input", name)) for name in graph.inputs}
        known |= {name: number_of(digest) for name, digest in index_of(graph.weights).items()}
        for node in graph.nodes:
            call = node.op, repr(sorted(node.attributes.items())), *(known[x] for x in node.inputs)
            known |= {name: number_of((call, index)) for index, name in enumerate(node.outputs)}
        return {name: known[name] for name in graph.outputs}

    return numbered_outputs(for_inference(first)) == numbered_outputs(for_inference(second))
