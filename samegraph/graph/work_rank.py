"""Ranks nodes by their cost, to find the main node of a fused kernel."""

from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import PRODUCTS

# Operators that only move or convert data.
MOVES = ("Reshape", "Transpose", "Expand", "Slice", "Cast")


def work_rank(node: Node, graph: Graph) -> tuple[int, int]:
    """Return a sort key for the node's rough cost, which is the same for every backend.

    The key is the class of operator (4 is the costliest), then a size that orders the products.
    """
    if node.op in PRODUCTS:
        return 4, graph.types[node.output].size * graph.types[node.inputs[0]].size
    if any(word in node.op for word in ("Normalization", "Pool", "Softmax")):
        return 3, 0
    if node.op not in MOVES:
        return 2, 0
    return (0, 0) if node.op == "Reshape" else (1, 0)
