"""Turns the ratio of a new time to an old one into a verdict."""

import math

from samegraph.enums import SpeedVerdict
from samegraph.results.comparison import SpeedChange
from samegraph.results.records import Row
from samegraph.stats.intervals import Estimate


def verdict_of(ratio: Estimate, threshold: float) -> SpeedVerdict:
    """Judge a ratio, new over old, by where its interval lies relative to the threshold."""
    if ratio.interval is None:
        return SpeedVerdict.UNDECIDED
    low, high = ratio.interval
    if low > 1 + threshold:
        return SpeedVerdict.SLOWER
    if high < 1 and ratio.value < 1 - threshold:
        return SpeedVerdict.FASTER
    return SpeedVerdict.WITHIN if high <= 1 + threshold else SpeedVerdict.UNDECIDED


def is_settled(ratio: Estimate, threshold: float) -> bool:
    """Whether timing may stop. It goes on while a `within` could still become `faster`."""
    verdict = verdict_of(ratio, threshold)
    if verdict == SpeedVerdict.WITHIN:
        return ratio.interval is not None and ratio.interval[0] >= 1 - threshold
    return verdict != SpeedVerdict.UNDECIDED


def speed_change(old: Row, new: Row, phase: str, ratio: Estimate, threshold: float) -> SpeedChange:
    """Describe the change in a phase that both rows have."""
    medians = [(row.phases or {})[phase].median_ms for row in (old, new)]
    # The medians' quotient need not equal the estimated ratio. Share the difference between them,
    # so that the times do not contradict the ratio beside them.
    old_ms = math.sqrt(medians[0] * medians[1] / ratio.value)
    detectable = None
    if ratio.interval:
        detectable = (1 + threshold) * ratio.value / ratio.interval[0] - 1
    return SpeedChange(
        backend=new.label,
        phase=phase,
        old_ms=old_ms,
        new_ms=old_ms * ratio.value,
        ratio=ratio.value,
        ratio_ci=ratio.interval,
        verdict=verdict_of(ratio, threshold),
        detectable_slowdown=detectable,
    )
