"""The ratio of two times from separate runs, between which the machine's speed may have changed."""

import math
from collections.abc import Sequence
from statistics import median

from samegraph.stats.intervals import Estimate, Rounds, median_with_interval

_PROCESS_SPREAD = 1.02
UNKNOWN_DRIFT = 1.15


def ratio_across_runs(
    new: Rounds, old: Rounds, yardsticks: tuple[Sequence[float], Sequence[float]] | None
) -> Estimate:
    """`yardsticks` are the new and the old run's, round by round.

    Whether a program slows down with the yardstick is not known. So the interval holds both the
    ratio as measured and the ratio in yardsticks. It also holds that of the fastest rounds, since
    a machine has slow spells that the yardstick hardly feels.
    """
    times = [[median(samples) for samples in rounds] for rounds in (new, old)]
    measured = _ratio(*times)
    if measured.interval is None:
        return measured
    ends, spread = [*measured.interval, min(times[0]) / min(times[1])], UNKNOWN_DRIFT
    if yardsticks:
        relative = (
            [time / yardstick for time, yardstick in zip(*pair, strict=True)]
            for pair in zip(times, yardsticks, strict=True)
        )
        ends, spread = ends + (_ratio(*relative).interval or []), _PROCESS_SPREAD
    return Estimate(measured.value, [min(ends) / spread, max(ends) * spread])


def _ratio(new: Sequence[float], old: Sequence[float]) -> Estimate:
    """The two errors are independent, so their squares add up."""
    above, below = (median_with_interval([*map(math.log, each)]) for each in (new, old))
    middle = above.value - below.value
    if above.interval is None or below.interval is None:
        return Estimate(math.exp(middle), None)
    down = math.hypot(above.value - above.interval[0], below.interval[1] - below.value)
    up = math.hypot(above.interval[1] - above.value, below.value - below.interval[0])
    return Estimate(math.exp(middle), [math.exp(middle - down), math.exp(middle + up)])
