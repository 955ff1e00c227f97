"""Ends long chains of cheap operators, such as an unrolled CTC loss, on the CPU.

XLA would fuse the whole chain into each of its readers. The code, and the time to compile it, then
grow with the square of the chain's length.
"""

from collections import defaultdict
from dataclasses import replace

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.edges import use_counts
from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import BROADCASTING

from .table import OPERATORS
from .windows import unfused

_FUSED = {
    *BROADCASTING,
    *("Concat", "Expand", "Reshape", "Slice", "Transpose"),
    *("Abs", "Clip", "Exp", "Log", "Neg", "Relu", "Sigmoid", "Softplus", "Tanh"),
}
_LONGEST_CHAIN = 24
# A larger tensor takes longer to store than to compute again, as in a residual network.
_MAX_ELEMENTS = 2**12

OPERATORS.register("Stored")(lambda x: unfused(lambda same: same, x))


def with_chains_ended(graph: Graph) -> Graph:
    """Make XLA store each small tensor that ends a long chain and has several readers."""
    uses, types = use_counts(graph), dict(graph.types)
    fresh_name = GraphBuilder(types).fresh_name
    lengths: defaultdict[str, int] = defaultdict(int)
    nodes = []
    for node in graph.nodes:
        output = node.output
        length = 1 + max(lengths[name] for name in node.inputs) if node.op in _FUSED else 0
        if length > _LONGEST_CHAIN and uses[output] > 1 and types[output].size <= _MAX_ELEMENTS:
            computed = fresh_name(output)
            types[computed] = types[output]
            nodes += [
                replace(node, output=computed),
                Node(node.name, "Stored", (computed,), output),
            ]
        else:
            lengths[output] = length
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), types=types)
