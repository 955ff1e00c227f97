"""Inlines a file's own functions."""

from collections.abc import Iterable

import onnx
from onnx import inliner

from samegraph.errors import BadModel, Unsupported, summary
from samegraph.onnx_io.file import check_node_count, subgraphs_of

_DEEPEST_CALL = 100


def inlined(model: onnx.ModelProto) -> onnx.GraphProto:
    """Return the model's graph with its local functions inlined."""
    if not model.functions:
        return model.graph
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        """Count the nodes that there will be after inlining."""
        if depth > _DEEPEST_CALL:
            raise BadModel("its functions call one another without end")
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            total += sizes.get(key, 1) + sum(size(body.node, depth) for body in subgraphs_of(node))
        return total

    # Count the nodes before inlining, since nested calls can multiply them.
    check_node_count(size(model.graph.node, 0))
    # Refuse default attributes, which ONNX's inliner would silently drop.
    if any(each.attribute_proto for each in model.functions):
        raise Unsupported("functions with default attributes are not supported")
    try:
        return inliner.inline_local_functions(model).graph
    except Exception as error:
        raise Unsupported(f"its functions cannot be inlined ({summary(error)})") from error
