"""Loss and accuracy, counted in the same way from every backend's logits."""

from collections.abc import Sequence

import numpy as np

from samegraph.graph.model import Array
from samegraph.results.measures import Score

_TOP = 5


def scored(logits: Array, labels: Array, compute_seconds: float, data_seconds: float) -> Score:
    """Compute the loss and accuracy of one batch.

    A single logit is taken as class 1 of a binary classifier. A tie counts as a wrong prediction.
    """
    # The last batch may be padded, and its padding has no labels.
    logits = logits[: len(labels)].reshape(len(labels), -1).astype(np.float64)
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    with np.errstate(invalid="ignore"):
        logits -= logits.max(axis=1, keepdims=True)
    right = np.take_along_axis(logits, labels[:, None], axis=1)
    # Count the logits that are not below the true class's. Unlike `>=`, this counts NaNs too.
    ranks = np.count_nonzero(~(logits < right), axis=1)
    return Score(
        samples=len(labels),
        loss=float(np.mean(np.log(np.exp(logits).sum(axis=1)) - right[:, 0])),
        top1=float(np.mean(ranks == 1)),
        top5=float(np.mean(ranks <= _TOP)) if logits.shape[1] > _TOP else None,
        compute_seconds=compute_seconds,
        data_seconds=data_seconds,
    )


def joined(scores: Sequence[Score]) -> Score:
    """Combine the scores of several batches, weighted by their samples."""
    samples = sum(score.samples for score in scores)

    def share(name: str) -> float:
        return sum(round(getattr(score, name) * score.samples) for score in scores) / samples

    return Score(
        samples=samples,
        loss=sum(score.loss * score.samples for score in scores) / samples,
        top1=share("top1"),
        top5=None if scores[0].top5 is None else share("top5"),
        compute_seconds=sum(score.compute_seconds for score in scores),
        data_seconds=sum(score.data_seconds for score in scores),
    )
