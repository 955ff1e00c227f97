"""The ratio of two times from separate runs, between which the machine's speed may have changed.

That change is called drift. The drift probe measures it: fixed work that uses no framework, and is
timed in each round.
"""

import math
from collections.abc import Sequence
from statistics import median

from samegraph.stats.intervals import Estimate, Rounds, median_with_interval

# Factors that widen an interval: for the variation between processes, or for unmeasured drift.
_PROCESS_SPREAD = 1.02
UNKNOWN_DRIFT = 1.15


def ratio_across_runs(
    new: Rounds, old: Rounds, probes: tuple[Sequence[float], Sequence[float]] | None
) -> Estimate:
    """Estimate the new time over the old, with an interval that allows for machine drift.

    `probes` are the drift probe's times in the new and the old run, round by round. Whether a
    program slows down with the probe is not known, so the interval covers both the measured ratio
    and the ratio normalised by the probe. It also covers the ratio of the fastest rounds, since a
    machine has slow periods that hardly affect the probe.
    """
    times = [[median(samples) for samples in rounds] for rounds in (new, old)]
    measured = _ratio(*times)
    if measured.interval is None:
        return measured
    ends = [*measured.interval, min(times[0]) / min(times[1])]
    if probes:
        new_relative = [time / probe for time, probe in zip(times[0], probes[0], strict=True)]
        old_relative = [time / probe for time, probe in zip(times[1], probes[1], strict=True)]
        ends += _ratio(new_relative, old_relative).interval or []
    spread = _PROCESS_SPREAD if probes else UNKNOWN_DRIFT
    return Estimate(measured.value, [min(ends) / spread, max(ends) * spread])


def _ratio(new: Sequence[float], old: Sequence[float]) -> Estimate:
    """The ratio of two medians. Their errors are independent, so they add in quadrature."""
    above, below = (median_with_interval([*map(math.log, each)]) for each in (new, old))
    middle = above.value - below.value
    if above.interval is None or below.interval is None:
        return Estimate(math.exp(middle), None)
    down = math.hypot(above.value - above.interval[0], below.interval[1] - below.value)
    up = math.hypot(above.interval[1] - above.value, below.value - below.interval[0])
    return Estimate(math.exp(middle), [math.exp(middle - down), math.exp(middle + up)])
