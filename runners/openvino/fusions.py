"""Finds the nodes behind each layer of a model that OpenVINO has compiled.

A layer has the names of the last nodes in it, unless a rewrite made one up. Such a layer is
attributed if just one node of its kind lies after and before the same attributed layers as it does.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from samegraph.backends.contracts import Program
from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import PRODUCTS
from samegraph.graph.work_rank import MOVES

from ..common.fusions import FusionFinder
from ..common.onnx_names import nodes_by_onnx_name

_MAIN_OPERATORS = {
    "Convolution": ("Conv",),
    "Deconvolution": ("ConvTranspose",),
    "FullyConnected": ("Gemm", "MatMul"),
    "MatMul": ("Gemm", "MatMul"),
    "MVN": ("LayerNormalization", "GroupNormalization"),
    "RNNSeq": ("RNN", "GRU", "LSTM"),
    "Reduce": ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "GlobalAveragePool"),
}


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    originals: list[str]
    inputs: list[str]
    """The names of the layers that it reads."""


def attribute_layers(layers: list[Layer], program: Program) -> dict[str, tuple[str, ...]]:
    finder = FusionFinder(program.graph)
    named = nodes_by_onnx_name(program)

    def known_as(name: str) -> list[Node]:
        name = name.removesuffix("/WithoutBiases")
        return named.get(name) or ([finder.producers[name]] if name in finder.producers else [])

    nodes = {x.name: [node for name in x.originals for node in known_as(name)] for x in layers}
    made = {node.output for found in nodes.values() for node in found}
    for layer in layers:
        if _lacks_main(layer, nodes):
            fused = [x for last in nodes[layer.name] for x in finder.fused_into(last, made)]
            mains = {x.output for x in fused if x.op in (*PRODUCTS, *_MAIN_OPERATORS[layer.kind])}
            if len(mains) == 1:
                nodes[layer.name] = fused
    for layer, main in _by_position(layers, nodes, program.graph):
        folded = finder.following(main, "BatchNormalization") if main.op == "Conv" else []
        nodes[layer.name] += [main, *(node for node in folded if node.output not in made)]
    return {
        layer.name: () if _lacks_main(layer, nodes) else tuple(x.name for x in nodes[layer.name])
        for layer in layers
    }


def _lacks_main(layer: Layer, nodes: dict[str, list[Node]]) -> bool:
    wanted = _MAIN_OPERATORS.get(layer.kind)
    return wanted is not None and not any(node.op in wanted for node in nodes[layer.name])


def _by_position(
    layers: list[Layer], nodes: dict[str, list[Node]], graph: Graph
) -> list[tuple[Layer, Node]]:
    """Pair the layers that lack their main node with the nodes in the same position.

    Each attributed layer is a landmark with a bit of its own, except those that only move data,
    which OpenVINO reorders.
    """
    layer_bits = {}
    node_bits: dict[str, int] = defaultdict(int)
    for index, layer in enumerate(layers):
        for node in nodes[layer.name]:
            if node.op not in MOVES:
                layer_bits[layer.name] = 1 << index
                node_bits[node.output] |= 1 << index
    compiled = _Order({layer.name: layer.inputs for layer in layers}, layer_bits)
    written = _Order({node.output: list(node.inputs) for node in graph.nodes}, node_bits)
    lost = [layer for layer in layers if _lacks_main(layer, nodes)]
    pairs = []
    for ops in {_MAIN_OPERATORS[layer.kind] for layer in lost}:
        seeking = {x.name: x for x in lost if _MAIN_OPERATORS[x.kind] == ops}
        free = {x.output: x for x in graph.nodes if x.op in ops and x.output not in node_bits}
        offered = written.by_position(free)
        for position, names in compiled.by_position(seeking).items():
            if len(names) == len(offered.get(position, ())) == 1:
                pairs.append((seeking[names[0]], free[offered[position][0]]))
    return pairs


class _Order:
    """What comes before and after each vertex of a graph, whose vertices are given in order."""

    def __init__(self, inputs: dict[str, list[str]], landmarks: dict[str, int]) -> None:
        self._inputs = inputs
        self._before = self._up_to(landmarks)
        self._after = defaultdict(int, landmarks)
        for name in reversed(inputs):
            for operand in inputs[name]:
                self._after[operand] |= self._after[name]

    def _up_to(self, bits: dict[str, int]) -> dict[str, int]:
        reached = defaultdict(int, bits)
        for name, operands in self._inputs.items():
            for operand in operands:
                reached[name] |= reached[operand]
        return reached

    def by_position(self, names: Iterable[str]) -> dict[tuple[int, int, int], list[str]]:
        """Group these vertices by the landmarks before and after them.

        Only the first operand counts, since a convolution may have taken in a sum.
        """
        bits = {name: 1 << index for index, name in enumerate(names)}
        peers = self._up_to(bits)
        found = defaultdict(list)
        for name in bits:
            first = self._inputs[name][0]
            found[self._before[first], self._after[name], peers[first].bit_count()].append(name)
        return found
