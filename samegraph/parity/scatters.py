"""Handles a scatter that writes different values to one position.

ONNX leaves its result undefined, and a parallel kernel keeps whichever value it writes last.
"""

from collections.abc import Callable, Sequence

import numpy as np

from samegraph.enums import Verdict
from samegraph.graph.model import Arrays, Graph
from samegraph.results.records import Parity


def undefined_scatters(graph: Graph, evaluate: Callable[[], Arrays]) -> list[str]:
    """Name the nodes that write different values to one position.

    `evaluate` returns the graph's tensors. It is called only if the graph has such a scatter.
    """
    scatters = [x for x in graph.nodes_of("Scatter") if x.attributes["reduction"] == "none"]
    values = graph.weights | evaluate() if scatters else {}
    names = []
    for node in scatters:
        rows, updates = (values[name] for name in node.inputs[1:])
        _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
        if not np.array_equal(updates, updates[first[inverse]], equal_nan=True):
            names.append(node.name)
    return names


def inconclusive_if_undefined(parity: Parity, undefined: Sequence[str]) -> Parity:
    """Make a failure inconclusive, if one of the `undefined` scatters may have caused it."""
    is_other_node = parity.part == "nodes" and parity.first_bad_node not in undefined
    if parity.verdict != Verdict.FAIL or not undefined or is_other_node:
        return parity
    detail = (
        f"node {undefined[0]} writes different values to one position, so ONNX leaves its result "
        "undefined; give --inputs on which its indices do not repeat"
    )
    return Parity(verdict=Verdict.INCONCLUSIVE, part=parity.part, detail=detail)
