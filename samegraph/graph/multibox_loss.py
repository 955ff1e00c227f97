"""SSD's multibox loss (arXiv 1512.02325), with hard negative mining."""

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.loss_targets import Targets

_NEGATIVES_PER_POSITIVE = 3
# Random targets match one anchor in this many with an object. If most were matched, every negative
# would be used, and none would have to be mined.
_ANCHORS_PER_POSITIVE = 64


def multibox_loss(targets: Targets, logits: Tensor, boxes: Tensor) -> Tensor:
    """The mean over the images of their loss for each positive anchor.

    `logits` are batch x anchors x classes, with the background as class 0. `boxes` are four offsets
    for each anchor. Positive anchors add their cross-entropy and the smooth L1 loss of their
    offsets. The negative anchors with the largest cross-entropies add those.
    """
    batch, anchors, classes = logits.shape
    is_background = targets.labels("is_background", (batch, anchors), _ANCHORS_PER_POSITIVE)
    objects = targets.labels("objects", (batch, anchors), classes - 1)
    offsets = targets.new("offsets", boxes.type)
    is_positive = is_background.apply("Equal", 0)
    positives = _sum_by_image(is_positive.cast(logits.dtype))

    labels = (objects + 1) * is_positive.cast("int64")
    log_probabilities = logits.apply("LogSoftmax", axis=2).reshape(-1, classes)
    entropies = -_take_by_row(log_probabilities, labels.reshape(-1, 1)).reshape(batch, anchors)
    box_losses = _smooth_l1(boxes - offsets).reduce("ReduceSum", (2,), keepdims=False)
    positive_loss = _sum_by_image(is_positive.where(entropies + box_losses, 0))

    negatives = is_positive.where(0, entropies)
    hardest_first = _take_by_row(negatives, negatives.apply("TopK", k=anchors))
    ranks = logits.builder.constant(np.arange(anchors)[None], logits.dtype)
    is_mined = ranks.apply("Less", positives * _NEGATIVES_PER_POSITIVE)
    negative_loss = _sum_by_image(is_mined.where(hardest_first, 0))

    by_image = (positive_loss + negative_loss) / positives.apply("Max", 1)
    return by_image.reduce("ReduceMean", (0, 1), keepdims=False)


def _sum_by_image(x: Tensor) -> Tensor:
    return x.reduce("ReduceSum", (1,))


def _take_by_row(x: Tensor, columns: Tensor) -> Tensor:
    """Gather from each row of a matrix the entries that the same row of `columns` lists."""
    rows, width = x.shape
    return x.reshape(-1).take(columns + width * np.arange(rows)[:, None], 0)


def _smooth_l1(error: Tensor) -> Tensor:
    """Half the square of an error below 1, and else its size less a half."""
    clipped = error.apply("Clip", low=-1.0, high=1.0)
    return clipped * (error - clipped / 2)
