"""Gives nodes and weights the form in which Keras's layers hold them."""

from dataclasses import replace

from samegraph.graph.constants import FOLDED
from samegraph.graph.model import Graph
from samegraph.graph.passes.layout import SPATIAL, Layout, filters_last


def channels_first(graph: Graph) -> tuple[Graph, Layout]:
    """Keep images NCHW, but store filters as HWIO, which Keras wants in either format."""
    graph, layout = filters_last(graph)
    data_format = {"data_format": "channels_first"}
    nodes = (
        replace(node, attributes=node.attributes | data_format) if node.op in SPATIAL else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes)), layout


def with_weights_prepared(graph: Graph) -> Graph:
    """Weights that never change are transposed and rounded once, and not at every call."""
    weights = dict(graph.weights)
    nodes = []
    kept = {*graph.state, *graph.outputs}
    for node in graph.nodes:
        source = node.inputs[0]
        is_fixed = source in weights and kept.isdisjoint((source, node.output))
        if is_fixed and node.op in ("Cast", "Reshape", "Transpose"):
            weights[node.output] = FOLDED[node.op](weights[source], **node.attributes)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), weights=weights)
