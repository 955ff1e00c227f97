"""Computes on 8-bit, 16-bit and unsigned integers in int32 or int64.

Frameworks have few kernels for these types, but all can cast them. The cast back wraps around, as
the operator itself would.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import with_nodes_replaced
from samegraph.graph.passes.modes import pruned

WIDER_DTYPES = {
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64"), "int64"),
}
"""The dtype that each of these is computed in."""
KEEP_ANY_DTYPE = ("Cast", "Reshape", "Transpose")
"""The operators that take those dtypes as they are."""
_ORDERING = ("Less", "LessOrEqual", "Max", "Min", "ReduceMax", "ReduceMin", "ArgMax", "TopK")
# As an int64, the upper half of uint64's range is negative. Adding this restores the order.
_SIGN_BIT = -(2**63)


def with_wide_integers(graph: Graph) -> Graph:
    """Put casts around each node that computes on integers other than int32 and int64."""

    def rule_for(node: Node) -> Callable[..., Tensor] | None:
        is_narrow = any(graph.types[name].dtype in WIDER_DTYPES for name in node.inputs)
        if not is_narrow or node.op in KEEP_ANY_DTYPE:
            return None
        return partial(_widened, node.op, graph.types[node.output].dtype)

    return (
        pruned(with_nodes_replaced(graph, rule_for)) if any(map(rule_for, graph.nodes)) else graph
    )


def _widened(op: str, result_dtype: str, *operands: Tensor, **attributes: Any) -> Tensor:
    first, *rest = (x.cast(WIDER_DTYPES.get(x.dtype, x.dtype)) for x in operands)
    if operands[0].dtype != "uint64":
        return first.apply(op, *rest, **attributes).cast(result_dtype)
    if op in _ORDERING:
        y = (first + _SIGN_BIT).apply(op, *(x + _SIGN_BIT for x in rest), **attributes)
        y = y + _SIGN_BIT if result_dtype == "uint64" else y
    elif op == "Div":
        y = _unsigned_quotient(first, *rest)
    elif attributes.get("reduction") in ("max", "min"):
        raise Unsupported("a scatter of uint64 by its order is not supported")
    else:
        y = first if op == "Abs" else first.apply(op, *rest, **attributes)
    return y.cast(result_dtype)


def _unsigned_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Divide int64 tensors that hold the bits of uint64 ones."""
    # Half of `a` is never negative. Twice its quotient is right, or one too small.
    half = a.apply("Less", 0).where((a + _SIGN_BIT) / 2 + 2**62, a / 2)
    quotient = b.apply("Less", 0).where(0, half / b * 2)
    rest = a - quotient * b
    return quotient + (b + _SIGN_BIT).apply("LessOrEqual", rest + _SIGN_BIT).cast("int64")
