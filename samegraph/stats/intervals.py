"""Times, ratios and shares with their confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median, variance

from samegraph.stats.student import critical_value

Rounds = Sequence[Sequence[float]]
"""The time of each call in ms, in one sequence per round."""
MIN_ROUNDS_FOR_INTERVAL = 6
ERROR = 0.05
"""The probability that an interval misses the true value."""
# Consecutive rounds are correlated, so a long series is merged into this many batches.
_BATCHES = 12
# The share of the values at each end that a trimmed mean leaves out. A fifth is the usual choice
# for long-tailed noise, such as the occasional slow step on a shared machine.
_TRIM = 0.2


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval, which is None with too few rounds."""

    value: float
    interval: list[float] | None


def median_with_interval(values: Sequence[float], error: float = ERROR) -> Estimate:
    """The median, with the sign test's interval: the narrowest order statistics for `error`."""
    ordered = sorted(values)
    count = len(values)
    # `ways` is (count choose rank), and `tail` the sum of these up to `rank`.
    tail, ways, rank = 1, 1, 0
    while tail / 2**count <= error / 2:
        rank += 1
        ways = ways * (count - rank + 1) // rank
        tail += ways
    return Estimate(median(ordered), [ordered[rank - 1], ordered[-rank]] if rank else None)


def _batches(values: Sequence[float]) -> list[Sequence[float]]:
    """Split a series into runs of consecutive values. A short series gives runs of one."""
    count = len(values) if len(values) < 2 * _BATCHES else _BATCHES
    ends = [index * len(values) // count for index in range(count + 1)]
    return [values[start:end] for start, end in pairwise(ends)]


def time_of(rounds: Rounds, error: float = ERROR) -> Estimate:
    """The median of the rounds' medians. A round counts once, as its timings are correlated."""
    medians = [median(samples) for samples in rounds]
    batched = median_with_interval([median(batch) for batch in _batches(medians)], error)
    return containing(median(medians), batched.interval)


def containing(value: float, interval: list[float] | None) -> Estimate:
    """An estimate whose interval is extended, if need be, to contain its value."""
    return Estimate(value, interval and [min(value, interval[0]), max(value, interval[1])])


def _without_extremes(values: Sequence[float]) -> list[float]:
    cut = int(_TRIM * len(values))
    return sorted(values)[cut : len(values) - cut]


def paired_ratio(
    rounds: Rounds, baseline: Rounds, error: float = ERROR, margin: float = 0
) -> Estimate:
    """The ratio of two interleaved backends' times, from the rounds that both took part in.

    It is the trimmed mean of the rounds' log ratios, in which a slow period cancels, with Tukey and
    McLaughlin's t interval. `margin` is an independent uncertainty, as a share, that is added to
    the interval in quadrature.
    """
    pairs = zip(rounds, baseline, strict=False)  # one may have left the rounds early
    logs = [math.log(median(own) / median(other)) for own, other in pairs]
    means = [fmean(_without_extremes(batch)) for batch in _batches(logs)]
    kept = _without_extremes(means)
    middle = fmean(kept)
    if len(logs) < MIN_ROUNDS_FOR_INTERVAL:
        return Estimate(math.exp(middle), None)
    winsorized = [min(max(value, kept[0]), kept[-1]) for value in means]
    squares = variance(winsorized) * (len(means) - 1)
    standard_error = math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    half = math.hypot(critical_value(error, len(kept) - 1) * standard_error, math.log1p(margin))
    return Estimate(math.exp(middle), [math.exp(middle - half), math.exp(middle + half)])


def unpaired_ratio(rounds: Rounds, baseline: Rounds, error: float = ERROR) -> Estimate:
    """The ratio of backends timed one after the other.

    Its interval is the widest that the two backends' own intervals allow.
    """
    own, other = time_of(rounds, error), time_of(baseline, error)
    interval = None
    if own.interval and other.interval:
        interval = [own.interval[0] / other.interval[1], own.interval[1] / other.interval[0]]
    return Estimate(own.value / other.value, interval)


def wilson_interval(share: float, count: int) -> list[float]:
    """The interval of a share of `count` samples, which has a width at 0% and 100% too."""
    z = NormalDist().inv_cdf(0.975)
    centre = share + z**2 / (2 * count)
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    low, high = ((centre + sign * spread) / (1 + z**2 / count) for sign in (-1, 1))
    return [max(min(low, share), 0), min(max(high, share), 1)]
