"""Spares a recurrent layer the reordering of its gates, to ONNX's and back, on each call."""

from dataclasses import replace

import numpy as np

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.constants import FOLDED
from samegraph.graph.model import Array, Arrays, Graph, Node, TensorType
from samegraph.graph.shapes import GATES

from .edges import Links, rewritten
from .operators.recurrent import kernel_weights

_REARRANGING = ("Concat", "Reshape", "Slice", "Transpose")


def with_kernel_weights(graph: Graph) -> Graph:
    """Give recurrent layers their weights in PyTorch's gate order.

    Inference reorders them once. Training reads those that were PyTorch's before the export.
    """
    graph = replace(graph, types=dict(graph.types), weights=dict(graph.weights))
    fresh_name = GraphBuilder(graph.types).fresh_name

    def stored(array: Array, stem: str) -> str:
        name = fresh_name(f"{stem}:weights")
        graph.weights[name] = array
        graph.types[name] = TensorType(array.shape, array.dtype.name)
        return name

    def rule(node: Node, links: Links) -> Node | None:
        sources = _sources(node.inputs[1:4], links) if node.op in GATES else None
        if not sources:
            return None
        if graph.training:
            names = _originals(node, links, sources)
        else:
            names = [stored(x, node.output) for x in _reordered(node, links, graph.weights)]
        inputs = (node.inputs[0], *names, *node.inputs[4:])
        attributes = node.attributes | {"op": node.op, "trains": graph.training}
        return (
            replace(node, op="Recurrent", inputs=inputs, attributes=attributes) if names else None
        )

    return rewritten(graph, rule)


def _sources(names: tuple[str, ...], links: Links) -> set[str] | None:
    """The weights that these tensors are rearranged from, if they are nothing more."""
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) in links.graph.weights:
            found.add(name)
        elif (producer := links.producers.get(name)) and producer.op in _REARRANGING:
            waiting += producer.inputs
        else:
            return None
    return found


def _reordered(layer: Node, links: Links, weights: Arrays) -> list[Array]:
    def value(name: str) -> Array:
        if name in weights:
            return weights[name]
        producer = links.producers[name]
        return np.asarray(FOLDED[producer.op](*map(value, producer.inputs), **producer.attributes))

    given = [value(name) for name in layer.inputs[1:4]]
    return kernel_weights(layer.op, given, links.shape(layer.output), np.concatenate)


def _originals(layer: Node, links: Links, sources: set[str]) -> list[str]:
    """Name the weights from before the export, if each reaches the kernel unchanged."""
    numbered = {}
    count = 0
    for name in sources:
        kind = links.graph.types[name]
        numbered[name] = np.arange(count, count + kind.size).reshape(kind.shape)
        count += kind.size
    arrived = _reordered(layer, links, numbered)
    names = [name for x in arrived for name in sources if np.array_equal(numbered[name], x)]
    return names if len(names) == len(arrived) else []
