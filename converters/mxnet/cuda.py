"""Choices for cuDNN: channels-last images, and pools that round up instead of padding a copy."""

from dataclasses import replace

from samegraph.graph.model import Graph, Node
from samegraph.graph.padding import halves
from samegraph.graph.passes.layout import Layout, channels_last_where

from .operators.spatial import is_even

_WITH_NHWC = ("AveragePool", "BatchNormalization", "Conv", "GlobalAveragePool", "MaxPool")
# cuDNN's limits on batch norm's samples. In NHWC, MXNet gives it each pixel as a sample.
_MAX_ROWS_IN_TRAINING = 880_801
_MAX_ROWS_IN_INFERENCE = 65_535


def with_pools_rounding_up(graph: Graph) -> Graph:
    """Drop a max pool's extra pads at the end, where MXNet's `full` convention means the same."""

    def rounded_up(node: Node) -> Node:
        if node.op != "MaxPool" or is_even(node.attributes["pads"]):
            return node
        starts, _ = halves(node.attributes["pads"])
        sizes = graph.types[node.inputs[0]].shape[2:]
        axes = zip(
            sizes, starts, node.attributes["kernel"], node.attributes["strides"], strict=True
        )
        counts = tuple(-(-(size + 2 * pad - k) // step) + 1 for size, pad, k, step in axes)
        if counts != graph.types[node.output].shape[2:]:
            return node
        return replace(node, attributes=node.attributes | {"pads": starts * 2, "rounds_up": True})

    return replace(graph, nodes=tuple(map(rounded_up, graph.nodes)))


def in_nhwc(graph: Graph) -> tuple[Graph, Layout]:
    """Move nodes to channels-last where cuDNN allows, and give them the attribute `layout`."""

    def takes_nhwc(node: Node) -> bool:
        shape = graph.types[node.output].shape
        if node.op not in _WITH_NHWC or len(shape) != 4:
            return False
        if node.op == "BatchNormalization":
            limit = _MAX_ROWS_IN_TRAINING if graph.training else _MAX_ROWS_IN_INFERENCE
            return shape[0] * shape[2] * shape[3] <= limit
        return is_even(node.attributes.get("pads", ()))

    marked = (
        replace(node, attributes=node.attributes | {"layout": "NHWC"}) if takes_nhwc(node) else node
        for node in graph.nodes
    )
    graph = replace(graph, nodes=tuple(marked))
    return channels_last_where(graph, lambda node: "layout" in node.attributes)
