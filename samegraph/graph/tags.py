"""Tags that map a framework's operator names back to graph nodes.

A tag holds the node's index, because a framework might reject the node's own name.
"""

import re

from samegraph.graph.model import Graph, Node

_TAG = re.compile(r"node(\d+)_")


def tag(index: int) -> str:
    """Return the name prefix for the operators of the node at this index."""
    return f"node{index}_"


def tagged(graph: Graph, name: str) -> list[Node]:
    """Find the nodes of a program's graph whose tags are in an operator's name."""
    return [graph.nodes[int(index)] for index in _TAG.findall(name)]
