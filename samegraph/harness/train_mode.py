"""The training graph of a user's module, where its `train()` differs from the usual export."""

import math
from collections import Counter

from samegraph.contracts import TrainMode
from samegraph.graph.loss import CROSS_ENTROPY, describe_loss, with_loss
from samegraph.graph.model import Arrays, Graph, TensorType


def loss_for(mode: TrainMode, inferring: Graph) -> str | None:
    """A classifier's extra heads get the same labels as its main one."""
    if describe_loss(inferring) != CROSS_ENTROPY:
        return None
    logits = {inferring.types[name].shape for name in inferring.model_outputs}
    trained = {tuple(shape) for shape, _, has_gradient in mode.outputs.values() if has_gradient}
    return "classes" if len(trained) == 1 and trained <= logits else None


def obstacle_in(graph: Graph, mode: TrainMode) -> str | None:
    """Why an export does not hold what the module does in `train()`, if that can be seen."""
    if graph.opaque:
        return graph.opaque
    # The gate runs with dropout off, so it would not see this difference.
    exported, own = Counter[float](), Counter[float]()
    for node in graph.nodes_of("Dropout"):
        exported[node.attributes["ratio"]] += graph.types[node.output].size
    for ratio, count in mode.dropped:
        own[ratio] += count if ratio else 0
    for ratio in (*own, *exported):
        counts = [
            sum(count for each, count in side.items() if math.isclose(each, ratio, abs_tol=1e-6))
            for side in (own, exported)
        ]
        if counts[0] != counts[1]:
            return f"its export does not keep its dropout of {ratio:.3g}"
    return None


def module_only_graph(mode: TrainMode, inferring: Graph, weights: Arrays, reason: str) -> Graph:
    """A graph with nothing but the loss and the weights, for PyTorch to run the module itself."""
    types = {name: inferring.types[name] for name in inferring.model_inputs}
    inputs = tuple(types)
    outputs = {f"{name}_out" if name in inputs else name: x for name, x in mode.outputs.items()}
    types |= {name: TensorType(tuple(shape), dtype) for name, (shape, dtype, _) in outputs.items()}
    types |= {name: TensorType(x.shape, x.dtype.name) for name, x in weights.items()}
    graph = Graph(
        nodes=(),
        types=types,
        inputs=inputs,
        outputs=tuple(outputs),
        weights=weights,
        parameters=tuple(name for name in mode.parameters if name in weights),
        buffers=tuple(name for name in mode.buffers if name in weights),
        ranges={name: x for name, x in inferring.ranges.items() if name in inputs},
        opaque=reason,
    )
    differentiable = [name for name, (*_, has_gradient) in outputs.items() if has_gradient]
    return with_loss(graph, loss_for(mode, inferring) or "squares", differentiable)
