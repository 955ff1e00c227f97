"""Removes changes of shape that undo each other. MXNet copies for each, and merges none."""

from dataclasses import replace

from samegraph.graph.model import Graph, Node

from .editing import Editor, without_dead_nodes

_BY_ROW = ("FullyConnected", "LayerNormalization")
_BY_ELEMENT = ("Add", "Mul", "Sub", "WithScalar", "Dropout", "Gelu", "Relu", "Sigmoid", "Tanh")


def with_moves_merged(graph: Graph) -> Graph:
    """Two transposes or two reshapes in a row become one, or none."""
    made: dict[str, Node] = {}
    same: dict[str, str] = {}
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        earlier = made.get(node.inputs[0])
        if earlier and earlier.op == node.op == "Transpose":
            perm = tuple(earlier.attributes["perm"][axis] for axis in node.attributes["perm"])
            node = replace(node, inputs=earlier.inputs, attributes={"perm": perm})
        elif earlier and earlier.op == node.op == "Reshape":
            node = replace(node, inputs=earlier.inputs)
        if _changes_nothing(node, graph) and node.output not in graph.outputs:
            same[node.output] = node.inputs[0]
        else:
            made[node.output] = node
    return without_dead_nodes(replace(graph, nodes=tuple(made.values())))


def with_images_transposed_last(graph: Graph) -> Graph:
    """Give a sequence its height of one before it is transposed for a 1-D convolution, not after.

    oneDNN's transpose fails on a gradient that a reshape hands on from a convolution.
    """
    editor = Editor(graph)
    transposes = {node.output: node for node in graph.nodes_of("Transpose")}
    for node in graph.nodes:
        before, after = (graph.types[name].shape for name in (node.inputs[0], node.output))
        adds_height = (
            node.op == "Reshape" and len(before) == 3 and after == (*before[:2], 1, before[2])
        )
        if not (adds_height and node.inputs[0] in transposes):
            editor.nodes.append(node)
            continue
        editor.stand_for(node)
        transpose = transposes[node.inputs[0]]
        first, second, third = (axis + 1 for axis in transpose.attributes["perm"])
        images = editor.tensor(transpose.inputs[0]).unsqueeze(0)
        editor.emit(images.transpose(first, second, 0, third), node.output)
    return editor.finished()


def _changes_nothing(node: Node, graph: Graph) -> bool:
    if node.op == "Transpose":
        return list(node.attributes["perm"]) == sorted(node.attributes["perm"])
    return node.op == "Reshape" and graph.types[node.inputs[0]] == graph.types[node.output]


def with_tokens_first(graph: Graph, projections: set[str]) -> Graph:
    """Keeps attention's order of axes in the layers after it, if that leaves less to transpose.

    A layer that treats each row alike is moved in front of the swap of batch and tokens before it.
    The swap so travels on to the next attention's, and the two cancel.
    """
    graph = with_moves_merged(graph)
    editor = Editor(graph)
    swapped: dict[str, str] = {}
    copies: dict[str, str] = {}
    for node in graph.nodes:
        editor.stand_for(node)
        if node.op == "Transpose" and tuple(node.attributes["perm"]) == _swap(graph, node.output):
            swapped[node.output] = node.inputs[0]
            copies[node.inputs[0]] = node.output
        by_row = _operands_by_row(node, graph)
        if node.output in projections or not swapped.keys() & by_row:
            editor.nodes.append(node)
            continue
        for name in by_row:
            if name not in swapped and name not in copies:
                copies[name] = editor.emit(editor.tensor(name).transpose(*_swap(graph, name)))
        inputs = [swapped.get(x) or copies[x] if x in by_row else x for x in node.inputs]
        first, second, *rest = graph.types[node.output].shape
        kind = replace(graph.types[node.output], shape=(second, first, *rest))
        attributes = {"shape": kind.shape} if node.op == "Reshape" else node.attributes
        result = editor.add(node.op, inputs, kind, **attributes)
        swapped[node.output] = result.name
        editor.emit(result.transpose(*_swap(graph, node.output)), node.output)
    return min(graph, with_moves_merged(editor.finished()), key=_transposed_elements)


def _swap(graph: Graph, name: str) -> tuple[int, ...]:
    return (1, 0, *range(2, max(len(graph.types[name].shape), 3)))


def _operands_by_row(node: Node, graph: Graph) -> list[str]:
    """List the operands that share the result's first two axes, if the node ignores their order."""
    shapes = {name: graph.types[name].shape for name in node.inputs}
    result = graph.types[node.output].shape
    if node.op in (*_BY_ROW, "Reshape"):
        first = shapes[node.inputs[0]]
        is_blind = min(len(first), len(result)) > 2 and first[:2] == result[:2]
        return [node.inputs[0]] if is_blind else []
    wide = [name for name, shape in shapes.items() if len(shape) > len(result) - 2]
    is_blind = node.op in _BY_ELEMENT and all(shapes[name] == result for name in wide)
    return wide if is_blind and len(result) > 2 else []


def _transposed_elements(graph: Graph) -> int:
    return sum(graph.types[node.output].size for node in graph.nodes_of("Transpose"))
