"""Recovers the PyTorch calls that an export has decomposed."""

from collections import defaultdict
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from samegraph.graph.model import Graph, Node
from samegraph.graph.padding import Ints

from .edges import Links, rewritten
from .table import OPERATORS

OPERATORS.register("Silu")(functional.silu)


@OPERATORS.register("Linear")
def linear(x: Tensor, w: Tensor, b: Tensor | None = None, *, transpose_b: bool) -> Tensor:
    """Only a contiguous input is sure to be one product, with the bias in it."""
    return functional.linear(x.contiguous(), w if transpose_b else w.t(), b)


@OPERATORS.register("AttentionOnTransposedKeys")
def attention_on_transposed_keys(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, *, scale: float
) -> Tensor:
    return functional.scaled_dot_product_attention(queries, keys.mT, values, mask, scale=scale)


@OPERATORS.register("Split")
def split(x: Tensor, *, sizes: Ints, axis: int) -> list[Tensor]:
    parts = x.split(sizes, axis)
    return [parts[index] for index in range(len(sizes))]


def fused(graph: Graph) -> Graph:
    graph = rewritten(with_linear_layers(rewritten(graph, _attention)), _silu)
    return _with_splits(graph) if graph.training else graph


def with_linear_layers(graph: Graph) -> Graph:
    """Make one node of each product with a matrix, and its bias."""
    return rewritten(rewritten(graph, _linear), _biased)


def _linear(node: Node, links: Links) -> Node | None:
    if node.op != "MatMul" or not links.graph.types[node.output].is_float:
        return None
    x, w = node.inputs
    if len(links.shape(x)) < 2 or len(links.shape(w)) != 2:
        return None
    turn = links.producer(w, "Transpose")
    is_turned = turn is not None and tuple(turn.attributes["perm"]) == (1, 0)
    inputs = x, turn.inputs[0] if turn and is_turned else w
    op = "Gemm" if len(links.shape(x)) == 2 else "Linear"
    return Node(node.name, op, inputs, node.output, {"transpose_b": is_turned})


def _biased(node: Node, links: Links) -> Node | None:
    for made, bias in _either_way(node, "Add"):
        product = links.producer(made, "Gemm", "Linear")
        if product and len(product.inputs) == 2 and links.shape(bias) == links.shape(made)[-1:]:
            return replace(product, inputs=(*product.inputs, bias), output=node.output)
    return None


def _silu(node: Node, links: Links) -> Node | None:
    for x, gate in _either_way(node, "Mul"):
        if (sigmoid := links.producer(gate, "Sigmoid")) and sigmoid.inputs == (x,):
            return Node(node.name, "Silu", (x,), node.output)
    return None


def _either_way(node: Node | None, op: str) -> list[tuple[str, ...]]:
    return [node.inputs, node.inputs[::-1]] if node and node.op == op else []


def _attention(node: Node, links: Links) -> Node | None:
    """Fuse attention, unless it has dropout inside, whose mask the parity gate could not check."""
    softmax = _softmax(node.inputs[0], links) if node.op == "MatMul" else None
    if not softmax or softmax.attributes["axis"] != 3:
        return None
    (masked,) = softmax.inputs
    values = node.inputs[1]
    for scaled, *mask in _either_way(links.producer(masked, "Add"), "Add") or [(masked,)]:
        scores, scale = _unscaled(scaled, links)
        if not (product := links.producer(scores, "MatMul")):
            continue
        (queries, first), (keys, second) = (_unscaled(x, links) for x in product.inputs)
        shapes = [links.shape(x) for x in (queries, keys, values, masked)]
        is_by_head = all(len(shape) == 4 and shape[:2] == shapes[0][:2] for shape in shapes)
        mask_fits = links.shape(scores) == shapes[-1] and all(len(links.shape(x)) > 1 for x in mask)
        if is_by_head and mask_fits:
            inputs = queries, keys, values, *mask
            settings = {"scale": scale * first * second}
            return Node(node.name, "AttentionOnTransposedKeys", inputs, node.output, settings)
    return None


def _softmax(name: str, links: Links) -> Node | None:
    """Find the Softmax behind a tensor.

    An export may set the rows that are wholly masked to zero, as the fused kernel does.
    """
    if not (guard := links.producer(name, "Where")):
        return links.producer(name, "Softmax")
    condition, filling, shares = guard.inputs
    test = links.producer(condition, "IsNaN")
    zeroes_nan = test and test.inputs == (shares,) and links.number(filling) == 0
    keeps_shape = links.shape(name) == links.shape(shares)
    return links.producer(shares, "Softmax", uses=2) if zeroes_nan and keeps_shape else None


def _unscaled(name: str, links: Links) -> tuple[str, float]:
    """The tensor that this is a positive multiple of, and that factor."""
    if node := links.producer(name, "Mul", "Div"):
        for x, other in _either_way(node, "Mul") or [node.inputs]:
            factor = links.number(other)
            if factor and factor > 0 and links.shape(x) == links.shape(name):
                return x, factor if node.op == "Mul" else 1 / factor
    return name, 1.0


def _with_splits(graph: Graph) -> Graph:
    """Merge slices that partition a tensor into a Split.

    Each would otherwise get a gradient of the whole tensor's size.
    """
    groups: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for node in graph.nodes_of("Slice"):
        whole, part = (graph.types[name].shape for name in (*node.inputs, node.output))
        sliced_axes = [axis for axis, size in enumerate(whole) if part[axis] != size]
        if len(sliced_axes) == 1 and node.attributes["steps"][sliced_axes[0]] == 1:
            groups[node.inputs[0], sliced_axes[0]].append(node)
    changed: dict[str, list[Node]] = {}
    for (name, axis), slices in groups.items():
        spans = sorted(
            (x.attributes["starts"][axis], x.attributes["ends"][axis], x.output) for x in slices
        )
        starts, ends, outputs = zip(*spans, strict=True)
        if (*starts, graph.types[name].shape[axis]) == (0, *ends):
            settings = {"sizes": tuple(end - start for start, end, _ in spans), "axis": axis}
            joint = Node(slices[0].name, "Split", (name,), outputs[0], settings, outputs[1:])
            changed |= {output: [] for output in outputs} | {slices[0].output: [joint]}
    nodes = (new for node in graph.nodes for new in changed.get(node.output, [node]))
    return replace(graph, nodes=tuple(nodes))
