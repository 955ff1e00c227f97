"""Does once, at conversion, what the graph would do to its weights at every step."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from samegraph.config.precisions import HALF_TYPES
from samegraph.graph.constants import FOLDED
from samegraph.graph.edges import producers_of, use_counts
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.graph.passes.layout import Layout
from samegraph.graph.shapes import GATES

from .editing import without_dead_nodes

_MOVES = ("Concat", "Gather", "Reshape", "Slice", "Transpose")


def with_constants_folded(graph: Graph) -> Graph:
    """Fold the nodes that read only constants, which in inference means any weight.

    The runner rounds those whose type is a half one.
    """
    changing = set(graph.state if graph.training else ())
    weights, nodes = dict(graph.weights), []
    for node in graph.nodes:
        kind = graph.types[node.output]
        operands = [weights[x] for x in node.inputs if x in weights and x not in changing]
        if (
            node.op not in FOLDED
            or node.output in graph.outputs
            or len(operands) < len(node.inputs)
            or not 0 < kind.size <= sum(x.size for x in operands)
        ):
            nodes.append(node)
        elif kind.dtype in HALF_TYPES.values() and node.op == "Cast":
            weights[node.output] = operands[0]
        else:
            with np.errstate(all="ignore"):
                value = FOLDED[node.op](*operands, **node.attributes)
            weights[node.output] = np.asarray(value, kind.dtype)
    return without_dead_nodes(replace(graph, nodes=tuple(nodes), weights=weights))


@dataclass(frozen=True)
class _Pack:
    shapes: dict[str, tuple[int, ...]]
    """The shapes of the parameters in the pack."""
    indices: Array
    """Where each of its elements lies in those parameters, laid end to end."""

    def packed(self, parts: list[Array]) -> Array:
        return np.concatenate([part.ravel() for part in parts]).take(self.indices)

    def parts(self, packed: Array) -> Arrays:
        row = np.empty(packed.size, packed.dtype)
        row[self.indices] = packed
        pieces = np.split(row, np.cumsum([math.prod(shape) for shape in self.shapes.values()]))
        return {
            name: x.reshape(shape)
            for (name, shape), x in zip(self.shapes.items(), pieces, strict=False)
        }


@dataclass(frozen=True)
class PackedLayout(Layout):
    """Also keeps several parameters as one tensor. The optimisers treat each element alone."""

    packs: dict[str, _Pack] = field(default_factory=dict)

    def store(self, arrays: Arrays) -> Arrays:
        stored = super().store(arrays)
        for name, pack in self.packs.items():
            if stored.keys() >= pack.shapes.keys():
                stored[name] = pack.packed([stored.pop(part) for part in pack.shapes])
        return stored

    def restore(self, arrays: Arrays) -> Arrays:
        unpacked: Arrays = {}
        for name, array in arrays.items():
            unpacked |= self.packs[name].parts(array) if name in self.packs else {name: array}
        return super().restore(unpacked)


def with_parameters_packed(graph: Graph, layout: Layout) -> tuple[Graph, Layout]:
    """Train a kernel's weights directly, where they are only parameters rearranged."""
    producers = producers_of(graph)
    read = use_counts(graph)
    packs = {}
    layers = (node for node in graph.nodes if node.op in (*GATES, "FullyConnected"))
    for name in (name for node in layers for name in node.inputs[1:] if name in producers):
        steps = _moves_to(name, graph, producers)
        inside = [operand for node in steps for operand in _moved(node)]
        if steps and all(read[operand] == inside.count(operand) for operand in inside):
            parts = [operand for operand in dict.fromkeys(inside) if operand not in producers]
            if name not in graph.outputs and (pack := _pack(parts, steps, graph)):
                packs[name] = pack
    gone = {part for pack in packs.values() for part in pack.shapes}
    packed = replace(
        graph,
        nodes=tuple(node for node in graph.nodes if node.output not in packs),
        weights=PackedLayout(packs=packs).store(graph.weights),
        parameters=(*(name for name in graph.parameters if name not in gone), *packs),
    )
    return without_dead_nodes(packed), PackedLayout(layout.orders, packs)


def _moved(node: Node) -> tuple[str, ...]:
    return node.inputs[:1] if node.op == "Gather" else node.inputs


def _moves_to(name: str, graph: Graph, producers: dict[str, Node]) -> list[Node]:
    """The nodes that make a tensor, if all that they do is to move parameters' elements."""
    seen, waiting = set(), [name]
    while waiting:
        if (name := waiting.pop()) in seen or name in graph.parameters:
            continue
        node = producers.get(name)
        if node is None or node.op not in _MOVES:
            return []
        if node.op == "Gather" and node.inputs[1] not in graph.weights:
            return []
        seen.add(name)
        waiting += _moved(node)
    return [node for node in graph.nodes if node.output in seen]


def _pack(parts: list[str], steps: list[Node], graph: Graph) -> _Pack | None:
    """Trace the parameters' elements through the steps. Returns None unless each arrives once."""
    values = dict(graph.weights)
    count = 0
    for name in parts:
        kind = graph.types[name]
        values[name] = np.arange(count, count + kind.size).reshape(kind.shape)
        count += kind.size
    for node in steps:
        values[node.output] = FOLDED[node.op](*(values[x] for x in node.inputs), **node.attributes)
    indices = values[steps[-1].output]
    if (np.bincount(indices.ravel(), minlength=count) != 1).any():
        return None
    return _Pack({name: graph.types[name].shape for name in parts}, indices)
