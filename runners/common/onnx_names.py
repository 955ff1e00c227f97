"""The names by which an engine that reads ONNX knows a program's nodes."""

import onnx

from samegraph.backends.contracts import Program
from samegraph.graph.model import Node


def nodes_by_onnx_name(program: Program) -> dict[str, list[Node]]:
    named: dict[str, list[Node]] = {}
    if isinstance(program.native, str):  # a user's file, whose names the graph kept
        for node in program.graph.nodes:
            named.setdefault(node.name, []).append(node)
        return named
    producers = {program.handles[node.output]: node for node in program.graph.nodes}
    for written in onnx.ModelProto.FromString(program.native).graph.node:
        if written.output[0] in producers:
            named[written.name] = [producers[written.output[0]]]
    return named
