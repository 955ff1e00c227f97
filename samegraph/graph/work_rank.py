"""Ranks nodes by their cost, to find the main node of a fused kernel."""

from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import PRODUCTS

MOVES = ("Reshape", "Transpose", "Expand", "Slice", "Cast")


def work_rank(node: Node, graph: Graph) -> tuple[int, int]:
    """Return a sort key that orders nodes by their rough cost, alike for every backend."""
    if node.op in PRODUCTS:
        return 4, graph.types[node.output].size * graph.types[node.inputs[0]].size
    if any(word in node.op for word in ("Normalization", "Pool", "Softmax")):
        return 3, 0
    if node.op not in MOVES:
        return 2, 0
    return (0, 0) if node.op == "Reshape" else (1, 0)
