"""Passes that put a graph, in its final layout and types, as TensorFlow's own layers would."""

from dataclasses import replace

from samegraph.graph.builder import GraphBuilder
from samegraph.graph.constants import FOLDED
from samegraph.graph.edges import consumers_of, use_counts
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.modes import pruned

_MOVES = ("Cast", "Reshape", "Transpose")
_FUSED_ACTIVATIONS = ("Elu", "Gelu", "LeakyRelu", "Relu", "Sigmoid", "Tanh")


def with_moves_folded(graph: Graph) -> Graph:
    """Cast and transpose frozen weights once, since Grappler leaves large ones to each call."""
    if graph.training:
        return graph
    weights, nodes = dict(graph.weights), []
    for node in graph.nodes:
        if node.op in _MOVES and node.inputs[0] in weights and node.output not in graph.outputs:
            weights[node.output] = FOLDED[node.op](weights[node.inputs[0]], **node.attributes)
        else:
            nodes.append(node)
    return pruned(replace(graph, nodes=tuple(nodes), weights=weights))


def with_dense_layers(graph: Graph) -> Graph:
    """A product, its bias and its activation go over rows, with no Reshape to stop their fusion."""
    consumers = consumers_of(graph)
    reads = use_counts(graph)
    types = dict(graph.types)
    fresh_name = GraphBuilder(types).fresh_name
    replaced: dict[str, list[Node]] = {}

    def only_consumer(node: Node, *ops: str) -> list[Node]:
        return [x for x in consumers[node.output] if x.op in ops and reads[node.output] == 1]

    def rows_of(name: str) -> str:
        rows = fresh_name(f"{name}:rows")
        kind = types[name]
        types[rows] = replace(kind, shape=(kind.size // kind.shape[-1], kind.shape[-1]))
        return rows

    def reshape(owner: Node, source: str, output: str) -> Node:
        return Node(owner.name, "Reshape", (source,), output, {"shape": types[output].shape})

    for product in graph.nodes_of("MatMul"):
        x, w = product.inputs
        if len(types[w].shape) != 2:
            continue
        for add in only_consumer(product, "Add"):
            (bias,) = set(add.inputs) - {product.output}
            if types[bias].shape != types[w].shape[1:]:
                continue
            activation = only_consumer(add, *_FUSED_ACTIVATIONS)
            rows = rows_of(x)
            last = (add, *activation)[-1]
            operands = (rows, w, bias)
            total = rows_of(add.output)
            nodes = [reshape(product, x, rows)]
            nodes.append(Node(product.name, "Gemm", operands, total, {"transpose_b": False}))
            nodes += [replace(n, inputs=(total,), output=rows_of(n.output)) for n in activation]
            nodes.append(reshape(last, nodes[-1].output, last.output))
            replaced |= {product.output: [], add.output: []} | {last.output: nodes}
    return replace(_with_replaced(graph, replaced), types=types)


def _with_replaced(graph: Graph, replaced: dict[str, list[Node]]) -> Graph:
    """Replace nodes. `replaced` maps a node's output to the nodes that stand for it."""
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node.output, [node]))
    return replace(graph, nodes=nodes)
