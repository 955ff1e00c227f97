"""The training graph of a user's module, where its `train()` differs from the usual export.

The usual export is made in `eval()`, and is called `inferring` here. A `TrainMode` records what the
reference's worker saw the module do in `train()`.
"""

import math
from collections import Counter

import onnx

from samegraph.backends.contracts import TrainMode
from samegraph.enums import Mode
from samegraph.errors import UsageError
from samegraph.graph.loss import CROSS_ENTROPY, describe_loss, with_loss
from samegraph.graph.model import Graph, TensorType
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.source import ModelSource
from samegraph.run_config import RunConfig


def loss_for(mode: TrainMode, inferring: Graph) -> str | None:
    """The loss for the outputs of `train()`, or None for the default.

    A classifier's auxiliary heads get the same labels as its main one.
    """
    if inferring.unsupported_reason:  # it could not be exported, so only its outputs tell
        shapes = [shape for shape, _, has_gradient in mode.outputs.values() if has_gradient]
        return "classes" if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] > 1 else None
    if describe_loss(inferring) != CROSS_ENTROPY:
        return None
    logits = {inferring.types[name].shape for name in inferring.model_outputs}
    trained = {tuple(shape) for shape, _, has_gradient in mode.outputs.values() if has_gradient}
    return "classes" if len(trained) == 1 and trained <= logits else None


def obstacle_in(export: PreparedModel, mode: TrainMode, reference: ReferenceClient) -> str | None:
    """Why an export does not hold what the module does in `train()`, if it does not."""
    graph = export.graph
    if obstacle := graph.unsupported_reason or _lost_dropout(graph, mode):
        return obstacle
    # A detach or a custom backward is an obstacle only if it really changes the gradients.
    if mode.alters_gradients and graph.training and graph.parameters:
        path, ref = export.for_reference
        doing = "Comparing the export's gradients with the module's"
        if reference.rpc(doing).has_own_gradients(str(path), ref):
            return "it detaches a tensor or has a backward of its own, which ONNX cannot hold"
    return None


def _lost_dropout(graph: Graph, mode: TrainMode) -> str | None:
    """Say which dropout the export has lost or changed, if any."""
    # The parity gate compares results with dropout off, so it would miss this. For each dropout
    # ratio, count the tensor elements that it applies to in the export and in the module.
    exported, own = Counter[float](), Counter[float]()
    for node in graph.nodes_of("Dropout"):
        exported[node.attributes["ratio"]] += graph.types[node.output].size
    for ratio, count in mode.dropped:
        own[ratio] += count if ratio else 0
    for ratio in (*own, *exported):
        if _dropped_at(ratio, own) != _dropped_at(ratio, exported):
            return f"its export does not keep its dropout of {ratio:.3g}"
    return None


def _dropped_at(ratio: float, counts: Counter[float]) -> int:
    return sum(count for each, count in counts.items() if math.isclose(each, ratio, abs_tol=1e-6))


def module_only_graph(mode: TrainMode, inferring: Graph, source: ModelSource, reason: str) -> Graph:
    """A graph with nothing but the loss and the weights, for PyTorch to run the module itself."""
    # List the names that inference uses first, so that a shared weight keeps that name.
    names = sorted(mode.parameters + mode.buffers, key=lambda name: name not in inferring.weights)
    weights = source.weights(names)
    types = {name: inferring.types[name] for name in inferring.model_inputs}
    inputs = tuple(types)
    # Rename an output that has an input's name, since both are keys of `types`.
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
        unsupported_reason=reason,
    )
    differentiable = [name for name, (*_, has_gradient) in outputs.items() if has_gradient]
    return with_loss(graph, loss_for(mode, inferring) or "squares", differentiable)


def check_modes_agree(
    config: RunConfig, inferring: PreparedModel, training: Graph, export: onnx.GraphProto
) -> None:
    """Refuse a run that needs the module to behave alike in `train()` and `eval()`."""
    name = config.model.name
    if inferring.ref.outputs and Mode.INFER not in config.modes:
        raise UsageError("--expect needs --mode infer: this module gives other outputs in train()")
    if config.data and describe_loss(training) != describe_loss(inferring.graph):
        raise UsageError(f"in train(), {name} does not give logits like those of eval()")
    # `state` names the weights that training updates. `train` tests accuracy with the inference
    # graph, which must therefore be able to take each updated weight that it reads.
    read = {tensor for node in export.node for tensor in node.input}
    stale = read.intersection(training.state).difference(inferring.graph.state)
    if config.streams_data and stale:
        cause = f"train() changes {min(stale)}, which its export in eval() holds constant"
        raise UsageError(f"{name} could not be evaluated after training: {cause}")
