"""Warnings about what a user's graph suggests of the way that it was exported."""

from samegraph.graph.model import Graph
from samegraph.graph.shapes import GATES


def batch_axis_warnings(graph: Graph, batch_size: int) -> list[str]:
    """Warn if a recurrent layer's batch suggests that the inputs' first axis is not the batch."""
    # `GATES` lists the recurrent operators, whose input has the batch as axis 1.
    batches = {graph.types[x.inputs[0]].shape[1] for x in graph.nodes if x.op in GATES}
    if all(size % batch_size == 0 for size in batches):
        return []
    return [
        f"The batch is taken to be {batch_size}, but a recurrent layer sees {min(batches)}. If time"
        " is the first axis, samples per second are really steps per second."
    ]


def batch_norm_warnings(graph: Graph) -> list[str]:
    """Warn if the exporter may have folded batch norm away, leaving convolutions with biases."""
    biases = [node.inputs[2] for node in graph.nodes_of("Conv") if len(node.inputs) == 3]
    norms = ("BatchNormalization", "GroupNormalization", "LayerNormalization")
    if not biases or any(node.op in norms for node in graph.nodes):
        return []
    # Recognise folded batch norm by the names that PyTorch's two exporters give such biases.
    if any(name.startswith("onnx::Conv") or name.endswith("weight_bias") for name in biases):
        return ["The file's batch norm was folded into its convolutions, so it trains without any."]
    return [
        "The file has no batch norm. If the network had any, it was folded away, and training"
        " here does without it."
    ]
