"""Finds self-attention, and gives it to the two kernels that MXNet has for its products.

They read each head's queries, keys and values where one projection left them, which saves all the
slices and transposes in between. However a model writes those, tracing the elements' indices
through them shows what they amount to.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from samegraph.graph.builder import Tensor, concat
from samegraph.graph.constants import FOLDED
from samegraph.graph.edges import producers_of, use_counts
from samegraph.graph.model import Array, Graph, Node

from .editing import Editor
from .transposes import with_tokens_first


@dataclass(frozen=True)
class _Path:
    """From a dense layer to an operand of a product, by steps that only move or scale."""

    layer: Node
    steps: list[Node]


@dataclass(frozen=True)
class _Attention:
    scores: Node
    mix: Node
    layers: list[Node]
    """The dense layers that make the queries, the keys and the values."""
    columns: list[Array]
    """The columns of each layer's result, indexed by head and depth."""
    is_batch_first: bool
    factor: float
    """What the scores are still to be multiplied by, after the kernel's own scale."""


def with_fused_attention(graph: Graph) -> Graph:
    found = _Finder(graph).attentions()
    if not found:
        return graph
    editor = Editor(graph)
    projections = {}
    roles = {node.output: each for each in found for node in (each.scores, each.mix)}
    scalings = {each.scores.output: each.factor for each in found if _is_scaled(graph, each.scores)}
    for node in graph.nodes:
        editor.stand_for(node)
        if (attention := roles.get(node.output)) and node is attention.scores:
            projections[node.output] = _project(editor, attention)
            factor = 1 if node.output in scalings else attention.factor
            _add_scores(editor, attention, projections[node.output], factor)
        elif attention:
            _add_mix(editor, attention, projections[attention.scores.output])
        elif node.inputs[0] in scalings:
            factor = scalings[node.inputs[0]] * _factor(node)
            editor.emit(_scaled(editor, editor.tensor(node.inputs[0]), factor), node.output)
        else:
            editor.nodes.append(node)
    return with_tokens_first(editor.finished(), {each.name for each in projections.values()})


def _scales(node: Node) -> bool:
    if node.op != "WithScalar" or not 0 < abs(node.attributes["number"]) < math.inf:
        return False
    op = node.attributes["op"]
    return bool(op == "Mul" or (op == "Div" and not node.attributes["is_first"]))


def _factor(node: Node) -> float:
    if not _scales(node):
        return 1
    return float(node.attributes["number"] ** (1 if node.attributes["op"] == "Mul" else -1))


def _is_scaled(graph: Graph, scores: Node) -> bool:
    """Whether the model's own scaling follows the scores, and can absorb the correction."""
    consumers = [node for node in graph.nodes if scores.output in node.inputs]
    return len(consumers) == 1 and _scales(consumers[0]) and scores.output not in graph.outputs


def _scaled(editor: Editor, x: Tensor, factor: float) -> Tensor:
    if math.isclose(factor, 1, rel_tol=4 * float(np.finfo(np.float32).eps)):
        return x
    return editor.add(
        "WithScalar", [editor.emit(x)], x.type, op="Mul", number=factor, is_first=False
    )


def _project(editor: Editor, attention: _Attention) -> Tensor:
    """One dense layer for all three, with the tokens' axis first and the heads interleaved."""
    editor.stand_for(first := attention.layers[0])
    heads, depth = attention.columns[0].shape
    x = editor.tensor(first.inputs[0])
    tokens = editor.types[attention.scores.output].shape[-1]
    if attention.is_batch_first:
        x = x.reshape(-1, tokens, x.shape[-1]).transpose(1, 0, 2)
    x = x.reshape(tokens, -1, x.shape[-1])
    operands = [editor.emit(x)]
    for operand in range(1, len(first.inputs)):
        parts = []
        for layer, columns in zip(attention.layers, attention.columns, strict=True):
            whole = editor.tensor(layer.inputs[operand])
            if operand == 1 and layer.attributes["turns_weight"]:
                whole = whole.transpose(1, 0)
            parts.append(whole.take(columns, 0))
        operands.append(editor.emit(concat(parts, 1).reshape(-1, *whole.shape[1:])))
    kind = replace(x.type, shape=(*x.shape[:2], 3 * heads * depth))
    return editor.add("FullyConnected", operands, kind, turns_weight=False)


def _add_scores(editor: Editor, attention: _Attention, projection: Tensor, factor: float) -> None:
    editor.stand_for(node := attention.scores)
    tokens, batch, _ = projection.shape
    heads = len(attention.columns[0])
    kind = replace(projection.type, shape=(batch * heads, tokens, tokens))
    scores = editor.add("AttentionScores", [projection.name], kind, heads=heads)
    scores = _scaled(editor, scores, factor)
    editor.emit(scores.reshape(*editor.types[node.output].shape), node.output)


def _add_mix(editor: Editor, attention: _Attention, projection: Tensor) -> None:
    node = attention.mix
    tokens, batch, _ = projection.shape
    heads, depth = attention.columns[0].shape
    weights = editor.emit(editor.tensor(node.inputs[0]).reshape(-1, tokens, tokens))
    kind = replace(projection.type, shape=(tokens, batch, heads * depth))
    mixed = editor.add("AttentionMix", [projection.name, weights], kind, heads=heads)
    by_head = mixed.reshape(tokens, batch, heads, depth).transpose(1, 2, 0, 3)
    editor.emit(by_head.reshape(*editor.types[node.output].shape), node.output)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = producers_of(graph)
        self._readings = use_counts(graph)

    def attentions(self) -> list[_Attention]:
        found = []
        waiting = None
        for node in self._graph.nodes_of("MatMul"):
            left, right = map(self._path, node.inputs)
            if left and right:
                waiting = node, left, right
            elif right and waiting:
                scores, *paths = waiting
                found.append(self._matched(scores, node, [*paths, right]))
                waiting = None
        return [each for each in found if each]

    def _path(self, name: str) -> _Path | None:
        steps: list[Node] = []
        while node := self._producers.get(name):
            if node.op == "FullyConnected":
                return _Path(node, steps[::-1])
            if node.op not in ("Reshape", "Slice", "Transpose") and not _scales(node):
                break
            steps.append(node)
            name = node.inputs[0]
        return None

    def _matched(self, scores: Node, mix: Node, paths: list[_Path]) -> _Attention | None:
        types = self._graph.types
        layers = [path.layer for path in paths]
        *stack, tokens, depth = shape = types[scores.inputs[0]].shape
        others = [types[name].shape for name in (scores.inputs[1], *mix.inputs)]
        rows = math.prod(types[layers[0].output].shape[:-1])
        if (
            others != [(*stack, depth, tokens), (*stack, tokens, tokens), shape]
            or rows % tokens
            or math.prod(stack) % (rows // tokens)
            or any(map(_scales, paths[2].steps))
            or not self._can_be_merged(paths, [*scores.inputs, mix.inputs[1]])
        ):
            return None
        batch = rows // tokens
        queries, keys, values = map(self._indices, paths)
        indices = [
            x.reshape(batch, -1, tokens, depth) for x in (queries, keys.swapaxes(-1, -2), values)
        ]
        widths = [types[layer.output].shape[-1] for layer in layers]
        columns = [x[0, :, 0] % width for x, width in zip(indices, widths, strict=True)]
        factor = math.sqrt(depth) * math.prod(_factor(x) for path in paths for x in path.steps)
        orders = {
            False: np.arange(rows).reshape(tokens, batch).T,
            True: np.arange(rows).reshape(batch, tokens),
        }
        for is_batch_first, order in orders.items():
            if all(
                (x == order[:, None, :, None] * width + chosen[:, None]).all()
                for x, width, chosen in zip(indices, widths, columns, strict=True)
            ):
                return _Attention(scores, mix, layers, columns, is_batch_first, factor)
        return None

    def _can_be_merged(self, paths: list[_Path], ends: list[str]) -> bool:
        """Whether the layers read one input, and nothing else needs their results."""
        steps = {node.output: node for path in paths for node in path.steps}
        inside = [*ends, *(node.inputs[0] for node in steps.values())]
        alike = {(path.layer.inputs[0], len(path.layer.inputs)) for path in paths}
        return len(alike) == 1 and all(self._readings[x] == inside.count(x) for x in inside)

    def _indices(self, path: _Path) -> Array:
        kind = self._graph.types[path.layer.output]
        indices: Array = np.arange(kind.size, dtype=np.int32).reshape(kind.shape)
        for node in path.steps:
            if not _scales(node):
                indices = FOLDED[node.op](indices, **node.attributes)
        return indices
