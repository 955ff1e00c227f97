"""Percentiles of per-call latency, with intervals that allow for correlation within a round."""

import math
from bisect import bisect_right
from itertools import pairwise

from samegraph.results.measures import Percentile
from samegraph.stats.intervals import MIN_ROUNDS_FOR_INTERVAL, Rounds

QUANTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}
# The probability on each side of a 95% interval.
_TAIL = 0.025
# A share of calls above a bound that rules out the 1% which p99 allows.
_CLEARLY_TOO_MANY = 0.1


def min_samples(share: float) -> int:
    """The fewest timings that can bound this percentile.

    With fewer, even the slowest timing may well be below the true percentile.
    """
    return math.ceil(math.log(_TAIL) / math.log(share))


def percentiles(rounds: Rounds) -> dict[str, Percentile | None]:
    """Estimate each of `QUANTILES` from all rounds' timings. None where there are too few."""
    each = [sorted(samples) for samples in rounds]
    pooled = sorted(sample for samples in each for sample in samples)
    found = {name: _percentile(pooled, each, share) for name, share in QUANTILES.items()}
    # Raise each interval's upper end to at least that of the percentile below it.
    for lower, higher in pairwise(filter(None, found.values())):
        ends = lower.ci_ms[1], higher.ci_ms[1]
        higher.ci_ms[1] = None if ends[0] is None or ends[1] is None else max(ends[0], ends[1])
    return found


def _percentile(pooled: list[float], rounds: Rounds, share: float) -> Percentile | None:
    """One percentile of the sorted timings, `pooled`. `share` is 0.99 for p99.

    Correlated timings are worth fewer independent ones, by a factor called the design effect. The
    interval's ranks are found for that smaller count, and then scaled back.
    """
    count = len(pooled)
    if count < min_samples(share) or len(rounds) < MIN_ROUNDS_FOR_INTERVAL:
        return None
    value = pooled[math.ceil(share * count - 1e-9) - 1]
    # Take the design effect at the median too: a tail has too few samples to show it by itself.
    effect = max(_design_effect(rounds, x) for x in (value, pooled[(count - 1) // 2]))
    effective = max(1, round(count / effect))
    low, high = _ranks(effective, share)
    upper = None if high is None else pooled[math.ceil(high * count / effective) - 1]
    return Percentile(ms=value, ci_ms=[pooled[(low - 1) * count // effective], upper])


def _design_effect(rounds: Rounds, value: float) -> float:
    """How many of these correlated timings are worth one independent timing."""
    below = [bisect_right(samples, value) for samples in rounds]
    count = sum(map(len, rounds))
    share = sum(below) / count
    if share == 1:
        return 1
    scatter = sum((x - share * len(samples)) ** 2 for x, samples in zip(below, rounds, strict=True))
    observed = scatter * len(rounds) / (len(rounds) - 1)
    independent = count * share * (1 - share)
    return max(1, observed / independent * (count - 1) / count)


def _ranks(count: int, share: float) -> tuple[int, int | None]:
    """The 1-based ranks that bound a percentile's interval. The upper is None if none suffices."""
    # Sum the binomial distribution within 8 standard deviations. The rest is negligible.
    window = 10 + int(8 * math.sqrt(count * share * (1 - share)))
    middle = round(count * share)
    low, total = 1, 0.0
    for below in range(max(0, middle - window), min(count, middle + window)):
        ways = math.lgamma(count + 1) - math.lgamma(below + 1) - math.lgamma(count - below + 1)
        total += math.exp(ways + below * math.log(share) + (count - below) * math.log1p(-share))
        if total <= _TAIL:
            low = below + 1
        if total >= 1 - _TAIL:
            return low, below + 1
    return low, None


def clearly_exceeds(rounds: Rounds, bound_ms: float) -> bool:
    """Whether these few rounds already show that p99 is above the bound.

    That takes a slow call in over half of the rounds, since a burst of noise can fill one or two.
    """
    slow = [sum(sample > bound_ms for sample in samples) for samples in rounds]
    is_common = sum(slow) > _CLEARLY_TOO_MANY * sum(map(len, rounds))
    return is_common and sum(map(bool, slow)) > len(rounds) / 2
