"""Counts a graph's FLOPs.

As is usual, each multiply-add of a convolution, matrix product or recurrent layer counts as two,
and the other operators count as nothing.
"""

import math

from samegraph.enums import Mode
from samegraph.graph.flow import reached_from
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.modes import for_inference
from samegraph.graph.shapes import GATES, PRODUCTS


def layer_count(graph: Graph) -> int:
    """Count the convolutions, matrix products and recurrent layers that have weights."""
    computed = reached_from(graph, graph.inputs)
    return sum(x.op in PRODUCTS and not computed.issuperset(x.inputs[:2]) for x in graph.nodes)


def flops(graph: Graph, mode: Mode) -> dict[str, int]:
    """Count the FLOPs of each phase: inference, or forward, backward and the whole iteration.

    Backward repeats a product once for each of its operands that has a gradient.
    """
    if mode == Mode.INFER:
        graph = for_inference(graph)
    products = [pair for node in graph.nodes for pair in _products(node, graph)]
    forward = sum(count for count, _ in products)
    if mode == Mode.INFER:
        return {"inference": forward}
    trained = reached_from(graph, graph.parameters)
    backward = sum(count * sum(x in trained for x in operands) for count, operands in products)
    return {"forward": forward, "backward": backward, "iteration": forward + backward}


def multiply_adds(node: Node, graph: Graph) -> int:
    """Count the multiply-adds of one node's forward pass."""
    return sum(count for count, _ in _products(node, graph)) // 2


def _products(node: Node, graph: Graph) -> list[tuple[int, tuple[str, ...]]]:
    """List the node's matrix products or convolution, each as its FLOPs and its two operands."""
    if node.op not in PRODUCTS:
        return []
    x, w, result = (graph.types[name] for name in (*node.inputs[:2], node.output))
    if node.op in GATES:
        steps, recurrent = math.prod(x.shape[:2]), node.inputs[2]
        return [
            (2 * steps * w.size, node.inputs[:2]),
            (2 * steps * graph.types[recurrent].size, (node.output, recurrent)),
        ]
    if node.op in ("Gemm", "MatMul"):
        return [(2 * result.size * x.shape[-1], node.inputs[:2])]
    # Each weight is used once per position: of Conv's output, or of ConvTranspose's input.
    grid = result if node.op == "Conv" else x
    return [(2 * w.size * (grid.size // grid.shape[1]), node.inputs[:2])]
