"""Merges the slices of one tensor into one Split.

A Split's gradient is a single Concat, whereas each Slice's gradient is as large as the whole input.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from samegraph.graph.model import Graph, Node


def with_splits(graph: Graph, among: Collection[str] | None = None) -> Graph:
    """Replace slices that partition one axis with a Split.

    If `among` is given, only the slices whose outputs it names are replaced.
    """
    siblings: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for node in graph.nodes_of("Slice"):
        whole, part = (graph.types[name].shape for name in (*node.inputs, node.output))
        sliced_axes = [axis for axis, size in enumerate(whole) if part[axis] != size]
        is_allowed = among is None or node.output in among
        if is_allowed and len(sliced_axes) == 1 and set(node.attributes["steps"]) == {1}:
            siblings[node.inputs[0], sliced_axes[0]].append(node)
    replaced: dict[str, list[Node]] = {}
    for (source, axis), slices in siblings.items():
        spans = sorted(
            (x.attributes["starts"][axis], x.attributes["ends"][axis], x.output) for x in slices
        )
        starts, ends, outputs = zip(*spans, strict=True)
        if (0, *ends) == (*starts, graph.types[source].shape[axis]):
            attributes = {"sizes": tuple(end - start for start, end, _ in spans), "axis": axis}
            split = Node(slices[0].name, "Split", (source,), outputs[0], attributes, outputs[1:])
            replaced |= {node.output: [] for node in slices} | {slices[0].output: [split]}
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node.output, [node]))
    return replace(graph, nodes=nodes)
