"""The passes that take a float32 graph to another precision, by one policy for every backend."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from samegraph.config.precisions import HALF_TYPES
from samegraph.graph.builder import GraphBuilder
from samegraph.graph.model import Graph, Node
from samegraph.graph.shapes import PRODUCTS

# Cheap operators, which run in half precision if their operands already are.
_FOLLOWERS = {
    *("Add", "Sub", "Mul", "Neg", "Dropout", "BatchNormalization"),
    *("Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    *("AveragePool", "GlobalAveragePool", "MaxPool"),
    *("Concat", "Expand", "Pad", "Reshape", "Slice", "Transpose"),
}
_REARRANGING = ("Concat", "Reshape", "Slice", "Transpose")
# A cheap operator with a constant this large stays in float32. The limit leaves room below
# float16's largest number.
_LARGEST_IN_HALF = 1e4


def widened(graph: Graph) -> Graph:
    """Convert float32 to float64.

    Run it before lowering, so that decompositions get exact constants.
    """
    # These are the attributes of a Cast.
    to_float32, to_float64 = {"dtype": "float32"}, {"dtype": "float64"}
    return replace(
        graph,
        nodes=tuple(
            replace(node, attributes=to_float64) if node.attributes == to_float32 else node
            for node in graph.nodes
        ),
        types={
            name: replace(kind, dtype="float64") if kind.dtype == "float32" else kind
            for name, kind in graph.types.items()
        },
        weights={
            name: array.astype(np.float64) if array.dtype == np.float32 else array
            for name, array in graph.weights.items()
        },
    )


def mixed(graph: Graph, precision: str, in_float32: Collection[str] = ()) -> Graph:
    """Insert casts if the precision is fp16 or bf16. Run it after lowering and layout.

    Convolutions, matrix products and recurrent layers run in half precision. Cheap operators do so
    if their operands are in half precision, unless they are listed `in_float32`. Inputs, weights,
    outputs and all other operators stay in float32.
    """
    if precision not in HALF_TYPES:
        return graph
    mixer = _Mixer(graph, HALF_TYPES[precision], _FOLLOWERS.difference(in_float32))
    for node in graph.nodes:
        mixer.add(node)
    return replace(graph, nodes=tuple(mixer.nodes), types=mixer.types)


def product_weights(graph: Graph, products: Collection[str] = PRODUCTS) -> set[str]:
    """Find the weights that are read only by `products`, such as Conv and MatMul.

    A weight may be an operand or a bias, and may be reshaped, sliced or transposed on the way.
    Inference can store these weights in half precision, since the product would round them anyway.
    """
    multiplied = {node.output for node in graph.nodes_of("MatMul")}
    otherwise_read = set(graph.outputs)
    for node in reversed(graph.nodes):
        is_bias = node.op == "Add" and not multiplied.isdisjoint(node.inputs)
        is_bias = is_bias and any(len(graph.types[x].shape) == 1 for x in node.inputs)
        leads_to_products = node.op in _REARRANGING and node.output not in otherwise_read
        if not (node.op in products or is_bias or leads_to_products):
            otherwise_read.update(node.inputs)
    return {name for name in graph.weights if graph.types[name].is_float} - otherwise_read


class _Mixer:
    """Rebuilds a graph node by node, with casts to and from half precision."""

    def __init__(self, graph: Graph, half: str, followers: set[str]) -> None:
        self._graph, self._half, self._followers = graph, half, followers
        self._fresh_name = GraphBuilder(graph.types).fresh_name
        self._outputs = set(graph.outputs)
        self._made_in_half: set[str] = set()
        self._copies: dict[tuple[str, str], str] = {}
        self.nodes: list[Node] = []
        self.types = dict(graph.types)

    def add(self, node: Node) -> None:
        # Cast only batch norm's first input: its weights and statistics always stay in float32.
        operands = node.inputs[:1] if node.op == "BatchNormalization" else node.inputs
        is_half = self._goes_in_half(node, operands)
        inputs = tuple(
            self._as(name, self._half if is_half and index < len(operands) else "float32", node)
            for index, name in enumerate(node.inputs)
        )
        if not is_half:
            self.nodes.append(replace(node, inputs=inputs))
            return
        first, *rest = map(self._in_half, node.outputs)
        self.nodes.append(replace(node, inputs=inputs, output=first, extra_outputs=tuple(rest)))
        for name in self._outputs.intersection(node.outputs):
            self._cast(self._copies[name, self._half], name, "float32", node)

    def _goes_in_half(self, node: Node, operands: tuple[str, ...]) -> bool:
        if self._graph.types[node.output].dtype != "float32":
            return False
        if node.op in PRODUCTS:
            return True
        if node.op not in self._followers or self._made_in_half.isdisjoint(operands):
            return False
        # Every other operand must be a stored array. Those and the attributes must fit in float16.
        others = [self._graph.weights.get(x) for x in operands if x not in self._made_in_half]
        settings = [value for value in node.attributes.values() if isinstance(value, float)]
        return all(x is not None and np.abs(x).max() < _LARGEST_IN_HALF for x in others + settings)

    def _in_half(self, name: str) -> str:
        """Declare a result in half precision.

        If it is a graph output it gets a new name, since its float32 copy needs the original name.
        """
        made = self._fresh_name(f"{name}:{self._half}") if name in self._outputs else name
        self.types[made] = replace(self._graph.types[name], dtype=self._half)
        self._made_in_half.add(name)
        self._copies[name, self._half] = made
        return made

    def _as(self, name: str, dtype: str, consumer: Node) -> str:
        """Return the name of the tensor in this dtype, adding a Cast if needed."""
        if self._graph.types[name].dtype != "float32" or self.types[name].dtype == dtype:
            return name
        if (name, dtype) not in self._copies:
            self._copies[name, dtype] = self._fresh_name(f"{name}:{dtype}")
            self._cast(name, self._copies[name, dtype], dtype, consumer)
        return self._copies[name, dtype]

    def _cast(self, source: str, copy: str, dtype: str, owner: Node) -> None:
        self.types[copy] = replace(self.types[source], dtype=dtype)
        self.nodes.append(Node(owner.name, "Cast", (source,), copy, {"dtype": dtype}))
