"""Names for a framework's operators that lead back to a node, whose own name it might refuse."""

import re

from samegraph.graph.model import Graph, Node

_TAG = re.compile(r"node(\d+)_")


def tag(index: int) -> str:
    return f"node{index}_"


def tagged(graph: Graph, name: str) -> list[Node]:
    """The nodes of a program's graph whose tags are in an operator's name."""
    return [graph.nodes[int(index)] for index in _TAG.findall(name)]
