"""The dtypes that each canonical operator accepts."""

from collections.abc import Iterator

from samegraph.graph.model import Graph, Node
from samegraph.onnx_io.integers import KEEP_ANY_DTYPE, WIDER_DTYPES

_MOVING = (*KEEP_ANY_DTYPE, "Concat", "Expand", "Gather", "Slice", "Where", "Equal")
_COUNTING = (
    *("Abs", "Add", "ArgMax", "BitwiseAnd", "CumSum", "Div", "Less", "LessOrEqual", "Max", "Min"),
    *("Mul", "Neg", "Pad", "ReduceMax", "ReduceMin", "ReduceSum", "Scatter", "Sub", "TopK"),
    "CachedAttention",
)
# Every operator accepts these.
_FLOATS = ("float32", "float64")
# The operators that accept each other dtype.
_OPERATORS_OF = {
    **dict.fromkeys(("int32", "int64", *WIDER_DTYPES), frozenset((*_MOVING, *_COUNTING))),
    "bool": frozenset((*_MOVING, "And", "Or", "Not")),
}


def type_problems(graph: Graph) -> Iterator[tuple[Node, str]]:
    """Yield each node with a dtype that it does not take, or an empty operand, and the reason."""
    # The only node that reads a half-precision or quantised input is its Cast to float32.
    narrow = graph.stored_dtypes.keys() & graph.inputs
    for node in (node for node in graph.nodes if narrow.isdisjoint(node.inputs)):
        kinds = [graph.types[name] for name in node.inputs]
        checked = [*kinds, graph.types[node.output]] if node.op == "Cast" else kinds
        for kind in checked:
            if kind.dtype not in _FLOATS and node.op not in _OPERATORS_OF.get(kind.dtype, ()):
                yield node, f"{node.op} in {kind.dtype} is not supported"
        # A Reshape may give an empty constant the name of an output.
        if node.op != "Reshape" and not all(kind.size for kind in kinds):
            yield node, "empty tensors are not supported"
