"""How closely two sets of logits agree, as top-1 agreement and KL divergence."""

import numpy as np

from samegraph.graph.model import Array
from samegraph.results.measures import Agreement
from samegraph.stats.intervals import wilson_interval
from samegraph.stats.samples import jackknife_interval


def log_softmax(scores: Array) -> Array:
    """The log-probabilities along the last axis."""
    shifted = scores - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def agreement(baseline: str, theirs: Array, own: Array) -> Agreement:
    """Compare logits with those of the backend `baseline`. Each token counts as one sample."""
    theirs, own = (x.reshape(-1, x.shape[-1]) for x in (theirs, own))
    divergences = np.array([_divergence(*pair) for pair in zip(theirs, own, strict=True)])
    count, kl = len(divergences), float(divergences.mean())
    top1 = float(np.mean(theirs.argmax(1) == own.argmax(1)))
    return Agreement(
        baseline=baseline,
        tokens=count,
        top1=top1,
        top1_ci=wilson_interval(top1, count),
        kl=kl,
        kl_ci=jackknife_interval(kl, (divergences.sum() - divergences) / (count - 1)),
    )


def _divergence(theirs: Array, own: Array) -> float:
    expected, actual = (log_softmax(x.astype(np.float64)) for x in (theirs, own))
    is_possible = expected > -np.inf
    expected, actual = expected[is_possible], actual[is_possible]
    return max(float(np.exp(expected) @ (expected - actual)), 0)
