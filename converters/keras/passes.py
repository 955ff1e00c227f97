"""Puts weights in the form in which Keras's layers hold them."""

from dataclasses import replace

from samegraph.graph.constants import FOLDED
from samegraph.graph.model import Graph, Node
from samegraph.graph.sketch import Sketch

_TAKE_A_FORMAT = (
    *("Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
    *("BatchNormalization", "GroupNormalization"),
)


def channels_first(graph: Graph) -> Graph:
    """Images stay as they are, but in either format Keras's kernels end in input and output."""
    fresh_name, types, nodes = Sketch(graph.types).fresh_name, dict(graph.types), []
    for node in graph.nodes:
        if node.op in ("Conv", "ConvTranspose") or node.attributes.get("transpose_b"):
            x, w, *bias = node.inputs
            kernel, shape = fresh_name(f"{w}:kernel"), types[w].shape
            perm = (*range(2, len(shape)), 1, 0)
            types[kernel] = replace(types[w], shape=tuple(shape[axis] for axis in perm))
            nodes.append(Node(node.name, "Transpose", (w,), kernel, {"perm": perm}))
            node = replace(node, inputs=(x, kernel, *bias))
        if node.op == "Gemm":
            node = replace(node, attributes={"transpose_b": False})
        elif node.op in _TAKE_A_FORMAT:
            node = replace(node, attributes=node.attributes | {"data_format": "channels_first"})
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), types=types)


def with_weights_prepared(graph: Graph) -> Graph:
    """Weights that never change are transposed and rounded once, and not at every call."""
    weights, nodes, kept = dict(graph.weights), [], {*graph.state, *graph.outputs}
    for node in graph.nodes:
        source = node.inputs[0]
        is_fixed = source in weights and kept.isdisjoint((source, node.output))
        if is_fixed and node.op in ("Cast", "Reshape", "Transpose"):
            weights[node.output] = FOLDED[node.op](weights[source], **node.attributes)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), weights=weights)
