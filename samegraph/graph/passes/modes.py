"""Passes that turn the stored training graph into the graph of one mode."""

from dataclasses import replace

from samegraph.enums import Mode
from samegraph.graph.model import Graph, Node


def for_mode(graph: Graph, mode: Mode) -> Graph:
    """Return the graph to run in one mode."""
    return graph if mode == Mode.TRAIN else for_inference(graph)


def for_inference(graph: Graph) -> Graph:
    """Remove the loss and dropout, and switch batch norm to its running statistics."""
    graph = without_dropout(graph)
    nodes = tuple(
        replace(node, attributes={**node.attributes, "training": False})
        if "training" in node.attributes
        else node
        for node in graph.nodes
    )
    graph = replace(graph, inputs=graph.model_inputs, outputs=graph.model_outputs)
    return pruned(replace(graph, nodes=nodes, loss=None, targets=()))


def without_dropout(graph: Graph) -> Graph:
    """Remove every Dropout. One that makes a graph output becomes a Reshape, to keep its name."""
    # Such a graph has only the loss's nodes. Pruning it would lose the PyTorch module's weights.
    if graph.unsupported_reason and graph.training:
        return graph
    aliases: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(aliases.get(name, name) for name in node.inputs)
        if node.op != "Dropout":
            nodes.append(replace(node, inputs=inputs))
        elif node.output in graph.outputs:
            shape = graph.types[node.output].shape
            nodes.append(Node(node.name, "Reshape", inputs[:1], node.output, {"shape": shape}))
        else:
            aliases[node.output] = inputs[0]
    return pruned(replace(graph, nodes=tuple(nodes)))


def pruned(graph: Graph) -> Graph:
    """Remove the nodes and weights that the outputs do not depend on.

    Unused inputs stay, since the original module or ONNX file still takes them.
    """
    needed = {*graph.outputs, *graph.inputs}
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs, node.outputs)
    return replace(
        graph,
        nodes=tuple(node for node in graph.nodes if node.output in needed),
        types={name: kind for name, kind in graph.types.items() if name in needed},
        weights={name: array for name, array in graph.weights.items() if name in needed},
        parameters=tuple(name for name in graph.parameters if name in needed),
        buffers=tuple(name for name in graph.buffers if name in needed),
    )
