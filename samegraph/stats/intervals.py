"""Medians and their intervals, with no assumption about the shape of the noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

Rounds = Sequence[Sequence[float]]
"""The time of each call in ms, in one sequence per round."""
MIN_ROUNDS_FOR_INTERVAL = 6


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval, which is None with too few rounds."""

    value: float
    interval: list[float] | None


def median_with_interval(values: Sequence[float]) -> Estimate:
    """The median, with the sign test's interval: the narrowest order statistics that cover 95%."""
    ordered = sorted(values)
    count = len(values)
    # `ways` is (count choose rank), and `tail` the sum of these up to `rank`.
    tail, ways, rank = 1, 1, 0
    while tail * 40 <= 2**count:  # the binomial tail is at most 2.5%
        rank += 1
        ways = ways * (count - rank + 1) // rank
        tail += ways
    return Estimate(median(ordered), [ordered[rank - 1], ordered[-rank]] if rank else None)


def time_of(rounds: Rounds) -> Estimate:
    """The median of the rounds' medians. A round counts once, as its timings are correlated."""
    return median_with_interval([median(samples) for samples in rounds])


def paired_ratio(rounds: Rounds, baseline: Rounds) -> Estimate:
    """The median of the round-by-round ratios of two interleaved backends.

    A slow period hits both backends, and so cancels.
    """
    pairs = zip(rounds, baseline, strict=True)
    logs = median_with_interval([math.log(median(own) / median(other)) for own, other in pairs])
    return Estimate(math.exp(logs.value), logs.interval and [*map(math.exp, logs.interval)])


def unpaired_ratio(rounds: Rounds, baseline: Rounds) -> Estimate:
    """The ratio of backends timed one after the other.

    Its interval is the widest that the two backends' own intervals allow.
    """
    own, other = time_of(rounds), time_of(baseline)
    interval = None
    if own.interval and other.interval:
        interval = [own.interval[0] / other.interval[1], own.interval[1] / other.interval[0]]
    return Estimate(own.value / other.value, interval)
