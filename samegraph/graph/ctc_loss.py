"""The connectionist temporal classification (CTC) loss of Graves et al. (2006).

It is the forward algorithm in log space, unrolled over the time steps. Backends differentiate it
like any other part of the graph, so none uses its own CTC kernel.
"""

import numpy as np

from samegraph.errors import BadModel
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.loss_targets import Targets

# The log-probability of a state that no path has reached yet. With -inf, gradients would be NaN.
_UNREACHED = -1e9


def ctc_loss(targets: Targets, logits: Tensor) -> Tensor:
    """The mean negative log-likelihood of a transcript, for logits of batch x steps x classes.

    The last class is the blank. A transcript has half as many labels as there are steps, so that it
    fits even if a blank must separate all of them.
    """
    batch, steps, classes = logits.shape
    if steps < 4:
        raise BadModel(f"the CTC loss needs at least 4 time steps, and the network gives {steps}")
    length = steps // 2
    transcript = targets.labels("transcript", (batch, length), classes - 1)
    label_scores, blank_scores = _scores_by_step(logits, transcript)
    repeats = transcript.part(1, 1, length).apply("Equal", transcript.part(1, 0, length - 1))

    # These are the log-probabilities that a path is now at each label, or at the blank after it.
    # `at_start` is for the blank before the first label.
    unreached = logits.builder.full((batch, length), _UNREACHED, logits.dtype)
    at_label = concat([label_scores[0].part(1, 0, 1), unreached.part(1, 1, length)], 1)
    at_blank, at_start = unreached, blank_scores[0]
    for label_score, blank_score in zip(label_scores[1:], blank_scores[1:], strict=True):
        at_either = _log_add_exp(at_label, at_blank)
        # A path may go straight from one label to the next, unless the two are the same.
        leaving = repeats.where(at_blank.part(1, 0, length - 1), at_either.part(1, 0, length - 1))
        at_label = _log_add_exp(concat([at_start, leaving], 1), at_label) + label_score
        at_blank = at_either + blank_score
        at_start = at_start + blank_score
    likelihood = _log_add_exp(at_label, at_blank).part(1, length - 1, length)
    return -likelihood.reduce("ReduceMean", (0, 1), keepdims=False)


def _scores_by_step(logits: Tensor, transcript: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """For each step, the log-probabilities of the transcript's labels, and that of the blank."""
    batch, steps, classes = logits.shape
    by_class = logits.apply("LogSoftmax", axis=2).transpose(0, 2, 1)
    rows = transcript + classes * np.arange(batch)[:, None]
    labels = by_class.reshape(-1, steps).take(rows, 0).transpose(0, 2, 1).reshape(batch, -1)
    blanks = by_class.part(1, classes - 1, classes).reshape(batch, steps)
    return labels.split(steps, 1), blanks.split(steps, 1)


def _log_add_exp(first: Tensor, second: Tensor) -> Tensor:
    """Compute `log(exp(first) + exp(second))`.

    `first` must be the state that paths reach sooner. If it alone were `_UNREACHED`, `second` would
    be lost in rounding.
    """
    return first + (second - first).apply("Softplus")
