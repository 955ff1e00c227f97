"""Choices of kernel that depend on more than one node's types. They follow the lowering."""

from collections import Counter
from dataclasses import replace

from samegraph.graph.edges import producers_of
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.layout import Layout
from samegraph.graph.shapes import GATES

from .operators.elementwise import ARITHMETIC

_WIDEST_BLOCK = 16


def with_scalars(graph: Graph) -> Graph:
    """Use the scalar kernels for arithmetic with a constant number, as they are much faster."""
    state = set(graph.state)
    numbers = {
        name: array.item()
        for name, array in graph.weights.items()
        if array.size == 1 and array.dtype.kind == "f" and name not in state
    }

    def specialised(node: Node) -> Node:
        if node.op not in ARITHMETIC:
            return node
        for index in (1, 0):
            constant, x = node.inputs[index], node.inputs[1 - index]
            if constant in numbers and graph.types[x] == graph.types[node.output]:
                attributes = {"op": node.op, "number": numbers[constant], "is_first": index == 0}
                return replace(node, op="WithScalar", inputs=(x,), attributes=attributes)
        return node

    return replace(graph, nodes=tuple(map(specialised, graph.nodes)))


def with_shared_ties(graph: Graph) -> Graph:
    """Make ReduceMax and ReduceMin divide their gradient among ties. Only training pays for it."""
    nodes = (
        replace(node, attributes=node.attributes | {"shares_ties": True})
        if graph.training and node.op in ("ReduceMax", "ReduceMin")
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def with_plain_joins(graph: Graph) -> Graph:
    """Keep unaligned Concats from oneDNN, which crashes splitting a gradient in a channel block."""

    def is_uneven(node: Node) -> bool:
        shapes = [graph.types[name].shape for name in node.inputs]
        is_of_channels = len(shapes[0]) == 4 and node.attributes["axis"] == 1
        return is_of_channels and any(shape[1] % _WIDEST_BLOCK for shape in shapes)

    nodes = (
        replace(node, attributes=node.attributes | {"shape": graph.types[node.output].shape})
        if node.op == "Concat" and is_uneven(node)
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def with_dense_layers(graph: Graph) -> tuple[Graph, Layout]:
    """Products by weights become FullyConnected, and the weights are stored as that wants them.

    Other products cannot: in inference the kernel keeps the first weights that it sees.
    """
    fixed = _independent_of_inputs(graph)
    producers = producers_of(graph)
    nodes = [_dense_layer(node, graph, fixed, producers) for node in graph.nodes]
    uses = Counter(name for node in nodes for name in node.inputs) + Counter(graph.outputs)
    turns = Counter(node.inputs[1] for node in nodes if node.attributes.get("turns_weight"))
    turned = {name for name in turns if name in graph.weights and turns[name] == uses[name]}
    nodes = [
        replace(node, attributes={"turns_weight": False})
        if node.op == "FullyConnected" and node.inputs[1] in turned
        else node
        for node in _with_biases(nodes, graph, fixed, uses)
    ]
    layout = Layout(dict.fromkeys(turned, (1, 0)))
    weights = layout.store(graph.weights)
    types = graph.types | {n: replace(graph.types[n], shape=weights[n].shape) for n in turned}
    return replace(graph, nodes=tuple(nodes), types=types, weights=weights), layout


def may_fuse(graph: Graph) -> bool:
    """Whether oneDNN may fuse layers.

    A fused convolution keeps the first filters and batch norm scales that it sees.
    """
    if any(kind.dtype == "float64" for kind in graph.types.values()):
        return False  # the fused operators are oneDNN's, which lacks the type
    fixed = _independent_of_inputs(graph)
    layers = (*graph.nodes_of("Conv"), *graph.nodes_of("BatchNormalization"))
    return all(fixed.issuperset(node.inputs[1:]) for node in layers)


def changing_recurrences(graph: Graph) -> list[str]:
    """The kinds of recurrent layer with weights that depend on an input, and so cannot be kept."""
    fixed = _independent_of_inputs(graph)
    return [x.op for x in graph.nodes if x.op in GATES and not fixed.issuperset(x.inputs[1:4])]


def _independent_of_inputs(graph: Graph) -> set[str]:
    fixed = set(graph.weights)
    for node in graph.nodes:
        if fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
    return fixed


def _dense_layer(node: Node, graph: Graph, fixed: set[str], producers: dict[str, Node]) -> Node:
    if node.op not in ("Gemm", "MatMul") or not fixed.issuperset(node.inputs[1:]):
        return node
    x, w, *bias = node.inputs
    if len(graph.types[w].shape) != 2:
        return node
    turns = not node.attributes.get("transpose_b")
    if (
        w in producers
        and producers[w].op == "Transpose"
        and tuple(producers[w].attributes["perm"]) == (1, 0)
    ):
        w = producers[w].inputs[0]
        turns = not turns
    return Node(node.name, "FullyConnected", (x, w, *bias), node.output, {"turns_weight": turns})


def _with_biases(
    nodes: list[Node], graph: Graph, fixed: set[str], uses: Counter[str]
) -> list[Node]:
    """Fuse each bias addition into its dense layer. The bare layer is left with no consumer."""
    bare = {
        node.output: node
        for node in nodes
        if node.op == "FullyConnected" and len(node.inputs) == 2 and uses[node.output] == 1
    }

    def fused(node: Node) -> Node:
        if node.op != "Add":
            return node
        for y, bias in (node.inputs, node.inputs[::-1]):
            if y in bare and bias in fixed and graph.types[bias].shape == graph.types[y].shape[-1:]:
                return replace(bare[y], inputs=(*bare[y].inputs, bias), output=node.output)
        return node

    return list(map(fused, nodes))
