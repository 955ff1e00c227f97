"""The losses that turn any model into a training graph."""

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce

from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.ctc_loss import ctc_loss
from samegraph.graph.edges import producers_of
from samegraph.graph.flow import downstream, upstream
from samegraph.graph.loss_targets import Targets
from samegraph.graph.model import Graph, Node
from samegraph.graph.multibox_loss import multibox_loss

CROSS_ENTROPY = "softmax cross-entropy against random labels"
SQUARED_ERROR = "mean squared error against random targets, summed over the outputs"
# Descriptions of the other losses, keyed by the name of the loss's target input. A graph keeps no
# other record of which loss it has.
_DESCRIPTIONS = {
    "is_positive": "binary cross-entropy against random labels",
    "is_same": "contrastive loss with margin 1 against random labels",
    "is_lit": "binary cross-entropy against random pixels, plus the code's KL divergence",
    "next_value": "mean squared error of the prediction against random targets",
    "transcript": "CTC loss against random transcripts",
    "is_background": "multibox loss with hard negative mining against random boxes",
}
FROZEN = "frozen."
"""The start of the names of the weights that the loss `transfer` does not train."""


def with_loss(graph: Graph, kind: str | None = None, differentiable: Collection[str] = ()) -> Graph:
    """Append a loss to the graph. Weights that get no gradient from it become constants.

    `kind` is one of `LOSSES`, by default guessed from the outputs. For a graph with an
    `unsupported_reason`, the caller must name the `differentiable` outputs. If no output has a
    gradient, the graph is returned unchanged.
    """
    floats = [name for name in graph.inputs if graph.types[name].is_float]
    reached = downstream(graph, [*graph.parameters, *floats, *differentiable])
    builder = GraphBuilder(graph.types)
    builder.node_name = builder.stem = "loss"
    outputs = [builder.leaf(name, graph.types[name]) for name in graph.outputs if name in reached]
    if not outputs:
        return graph
    if kind is None:
        kind = "classes" if len(outputs) == 1 and _are_logits(graph, outputs[0]) else "squares"
    targets = Targets(builder)
    loss = LOSSES[kind](targets, *outputs)
    loss.name = builder.fresh_name("loss")
    added = builder.build([loss])
    names = tuple(targets.names)
    graph = replace(
        graph,
        nodes=(*graph.nodes, *added.nodes),
        types=graph.types | added.types,
        weights=graph.weights | added.weights,
        inputs=graph.inputs + names,
        outputs=(*graph.outputs, loss.name),
        loss=loss.name,
        targets=names,
        ranges=graph.ranges | targets.ranges,
    )
    if graph.unsupported_reason:
        return graph
    trained = upstream(graph, loss.name)
    if kind == "transfer":
        trained = {name for name in trained if not name.startswith(FROZEN)}
    return replace(graph, parameters=tuple(name for name in graph.parameters if name in trained))


def _are_logits(graph: Graph, output: Tensor) -> bool:
    """Guess whether an output holds class scores to which no softmax has been applied."""
    producers = producers_of(graph)
    last = producers[output.name]
    while last.op == "Reshape" and last.inputs[0] in producers:
        last = producers[last.inputs[0]]
    has_classes = output.rank == 2 or (output.rank == 3 and output.name == "logits")
    return has_classes and output.shape[-1] > 1 and last.op != "Softmax"


def _mean(x: Tensor) -> Tensor:
    return x.reduce("ReduceMean", range(x.rank), keepdims=False)


def _classes(targets: Targets, *outputs: Tensor) -> Tensor:
    """Cross-entropy, summed over heads of one shape, which share their labels."""
    heads = [output.reshape(-1, output.shape[-1]) for output in outputs]
    labels = targets.labels("labels", heads[0].shape[:1], heads[0].shape[1])
    return reduce(operator.add, [head.apply("SoftmaxCrossEntropyLoss", labels) for head in heads])


def _squared_errors(targets: Targets, *outputs: Tensor) -> Tensor:
    wanted = [targets.new(f"{y.name}:target", y.type) for y in outputs]
    errors = (output - target for output, target in zip(outputs, wanted, strict=True))
    # Some of the outputs may be in float64.
    return reduce(operator.add, [_mean(error * error).cast(outputs[0].dtype) for error in errors])


def _forecast(targets: Targets, prediction: Tensor, *states: Tensor) -> Tensor:
    """The mean squared error of the first output. The others are states for the next batch."""
    error = prediction - targets.new("next_value", prediction.type)
    return _mean(error * error)


def _binary_entropies(targets: Targets, name: str, logits: Tensor) -> Tensor:
    labels = targets.labels(name, logits.shape, 2).cast(logits.dtype)
    return logits.apply("Softplus") - logits * labels


def _contrastive(targets: Targets, distance: Tensor) -> Tensor:
    """The loss of a Siamese network, with a margin of 1 on the distance between a pair."""
    is_same = targets.labels("is_same", distance.shape, 2).cast(distance.dtype)
    shortfall = (-distance + 1).apply("Relu")
    return _mean(is_same * distance * distance + (-is_same + 1) * shortfall * shortfall)


def _variational(targets: Targets, logits: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """A VAE's loss per sample: summed over its pixels and over its latent code."""
    pixels = _mean(_binary_entropies(targets, "is_lit", logits))
    code = _mean(mean * mean + log_variance.apply("Exp") - log_variance - 1)
    return pixels * (logits.size // logits.shape[0]) + code * (mean.shape[1] / 2)


LOSSES: dict[str, Callable[..., Tensor]] = {
    "classes": _classes,
    "squares": _squared_errors,
    "binary": lambda targets, logits: _mean(_binary_entropies(targets, "is_positive", logits)),
    "pixels": lambda targets, logits: _classes(targets, logits.transpose(0, 2, 3, 1)),
    "contrastive": _contrastive,
    "variational": _variational,
    "transfer": _classes,
    "forecast": _forecast,
    "ctc": ctc_loss,
    "multibox": multibox_loss,
}


def loss_nodes(graph: Graph) -> list[Node]:
    """List the nodes between the model's outputs and the loss."""
    needed = {graph.loss}
    nodes = []
    for node in reversed(graph.nodes):
        if node.output in needed and node.output not in graph.model_outputs:
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def describe_loss(graph: Graph) -> str | None:
    """Describe the graph's loss in words. Returns None for an inference graph."""
    if not graph.training:
        return None
    if any(node.op == "SoftmaxCrossEntropyLoss" for node in loss_nodes(graph)):
        return CROSS_ENTROPY
    return _DESCRIPTIONS.get(graph.targets[0], SQUARED_ERROR)
