"""Describes a network's layers as text, so that a checkpoint can be matched to its network.

Checkpoints store this text, so a change to it needs a migration.
"""

from samegraph.graph.model import Graph, Node

_KEPT = (
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LRN", "RNN", "GRU", "LSTM"),
    *("BatchNormalization", "LayerNormalization", "GroupNormalization"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Clip", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"),
    "Softplus",
)


def layers_of(graph: Graph) -> list[str]:
    """Describe each layer. Nodes such as reshapes vary by batch or exporter, and are left out."""
    return [words for node in graph.nodes if (words := _described(node, graph))]


def _described(node: Node, graph: Graph) -> str | None:
    if node.op in ("Gemm", "MatMul"):
        return "Linear"
    # Keep an addition of two activations, as in a residual connection, but not that of a bias.
    if node.op == "Add" and not any(name in graph.weights for name in node.inputs):
        return "Add"
    if node.op not in _KEPT:
        return None
    windows = [name for name in ("kernel", "strides", "dilations") if name in node.attributes]
    sizes = [f"{name} {'x'.join(map(str, node.attributes[name]))}" for name in windows]
    return " ".join([node.op, *sizes])


def first_difference(saved: list[str], own: list[str]) -> str | None:
    """Say how a checkpoint's layers differ from the model's, or return None if they do not."""
    if len(saved) != len(own):
        return f"it has {len(saved):,} layers, and the model {len(own):,}"
    for number, (theirs, ours) in enumerate(zip(saved, own, strict=True), start=1):
        if theirs != ours:
            return f"its layer {number} is {theirs}, and the model's is {ours}"
    return None
