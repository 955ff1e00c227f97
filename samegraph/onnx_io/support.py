"""The dtypes that each canonical operator accepts. Every converter must support them."""

from samegraph.errors import Unsupported
from samegraph.graph.model import Graph

_MOVING = ("Cast", "Concat", "Expand", "Gather", "Reshape", "Slice", "Transpose", "Where", "Equal")
_COUNTING = (
    *("Abs", "Add", "ArgMax", "CumSum", "Div", "Less", "LessOrEqual", "Max", "Min", "Mul", "Neg"),
    *("Pad", "ReduceMax", "ReduceMin", "ReduceSum", "Sub"),
)
# The operators that accept each dtype. Every operator accepts float32.
_OPERATORS_OF = {
    "int64": {*_MOVING, *_COUNTING},
    "int32": {*_MOVING, *_COUNTING},
    "bool": {*_MOVING, "And", "Or", "Not"},
    "uint8": {"Cast", "Reshape", "Transpose"},
}


def check_types(graph: Graph) -> None:
    """Raise `Unsupported` for a dtype that an operator does not take, or for an empty operand."""
    # The only node that reads a half-precision or quantised input is its Cast to float32.
    narrow = graph.stored_dtypes.keys() & graph.inputs
    for node in (node for node in graph.nodes if narrow.isdisjoint(node.inputs)):
        kinds = [graph.types[name] for name in node.inputs]
        checked = [*kinds, graph.types[node.output]] if node.op == "Cast" else kinds
        for kind in checked:
            if kind.dtype != "float32" and node.op not in _OPERATORS_OF.get(kind.dtype, ()):
                raise Unsupported(f"node {node.name}: {node.op} in {kind.dtype} is not supported")
        if not all(kind.size for kind in kinds):
            raise Unsupported(f"node {node.name}: empty tensors are not supported")
    for name in (name for name in graph.inputs if name not in narrow):
        if (dtype := graph.types[name].dtype) not in ("float32", *_OPERATORS_OF):
            raise Unsupported(f"the input {name} is {dtype}, which is not supported")
