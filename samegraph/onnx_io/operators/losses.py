"""ONNX's loss operators."""

from samegraph.errors import BadModel
from samegraph.graph.builder import Tensor

from .indexing import gather_elements
from .table import reads


@reads("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    log_probabilities: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise BadModel(f"there is no reduction {reduction!r}")
    labels, builder = labels.cast("int64"), labels.builder
    is_ignored = builder.full(labels.shape, False, "bool")
    if ignore_index is not None:
        is_ignored = labels.apply("Equal", ignore_index)
        labels = is_ignored.where(0, labels)
    chosen = gather_elements(log_probabilities, labels.unsqueeze(1), axis=1).reshape(*labels.shape)
    weights = class_weights.take(labels, 0) if class_weights else builder.constant(1, chosen.dtype)
    losses = is_ignored.where(0, -chosen * weights)
    if reduction == "none":
        return losses
    axes = range(labels.rank)
    total = losses.reduce("ReduceSum", axes, keepdims=False)
    if reduction == "sum":
        return total
    return total / is_ignored.where(0, weights).reduce("ReduceSum", axes, keepdims=False)


@reads("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    log_probabilities = logits.apply("LogSoftmax", axis=1)
    loss = negative_log_likelihood(
        log_probabilities, labels, class_weights, ignore_index=ignore_index, reduction=reduction
    )
    return [loss, log_probabilities]
