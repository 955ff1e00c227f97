"""The default loss, which makes a training graph of any model."""

import operator
from dataclasses import replace
from functools import reduce

from samegraph.graph.flow import downstream, upstream
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.sketch import Sketch, Tensor

CROSS_ENTROPY = "softmax cross-entropy against random labels"
SQUARED_ERROR = "mean squared error against random targets, summed over the outputs"


def with_loss(graph: Graph) -> Graph:
    """Unchanged if no output has a gradient. Weights that get none become constants."""
    floats = [name for name in graph.inputs if graph.types[name].is_float]
    reached = downstream(graph, [*graph.parameters, *floats])
    sketch = Sketch(graph.types)
    sketch.node_name = sketch.stem = "loss"
    outputs = [sketch.leaf(name, graph.types[name]) for name in graph.outputs if name in reached]
    if not outputs:
        return graph
    ranges = dict(graph.ranges)
    if len(outputs) == 1 and _are_logits(graph, outputs[0]):
        logits = outputs[0].reshape(-1, outputs[0].shape[-1])
        targets = [sketch.leaf(sketch.fresh_name("labels"), TensorType(logits.shape[:1], "int64"))]
        ranges[targets[0].name] = logits.shape[1]
        loss = logits.apply("SoftmaxCrossEntropyLoss", *targets)
    else:
        targets = [sketch.leaf(sketch.fresh_name(f"{y.name}:target"), y.type) for y in outputs]
        loss = reduce(operator.add, map(_squared_error, outputs, targets))
    loss.name = sketch.fresh_name("loss")
    drawing, names = sketch.draw([loss]), tuple(target.name for target in targets)
    graph = replace(
        graph,
        nodes=(*graph.nodes, *drawing.nodes),
        types=graph.types | drawing.types,
        inputs=graph.inputs + names,
        outputs=(*graph.outputs, loss.name),
        loss=loss.name,
        targets=names,
        ranges=ranges,
    )
    trained = upstream(graph, loss.name)
    return replace(graph, parameters=tuple(name for name in graph.parameters if name in trained))


def _are_logits(graph: Graph, output: Tensor) -> bool:
    makers = {name: node for node in graph.nodes for name in node.outputs}
    last = makers[output.name]
    while last.op == "Reshape" and last.inputs[0] in makers:
        last = makers[last.inputs[0]]
    has_classes = output.rank == 2 or (output.rank == 3 and output.name == "logits")
    return has_classes and output.shape[-1] > 1 and last.op != "Softmax"


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    error = output - target
    return (error * error).reduce("ReduceMean", range(error.rank), keepdims=False)


def loss_nodes(graph: Graph) -> list[Node]:
    """Those between the model's outputs and the loss."""
    outputs, needed, nodes = set(graph.model_outputs), {graph.loss}, []
    for node in reversed(graph.nodes):
        if node.output in needed and node.output not in outputs:
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def describe_loss(graph: Graph) -> str | None:
    if not graph.training:
        return None
    return CROSS_ENTROPY if graph.nodes[-1].op == "SoftmaxCrossEntropyLoss" else SQUARED_ERROR
