"""Decides which backends need more rounds, and at which points the rounds may stop.

Stopping whenever an interval happens to look good would make it too narrow. So the rounds stop only
at a few points, called looks, which are planned in advance and share the interval's 5% error.
"""

import math

from samegraph.stats.intervals import Estimate
from samegraph.stats.ranking import TimingRecord, rank_range, ratio_between

# A backend whose time differs from every other's by at least this factor has a certain rank.
_CLEAR_GAP = 1.5


def planned_looks(first: float, last: float) -> list[float]:
    """The seconds after which to look: from `first` to `last`, each about twice the one before."""
    if last <= first:
        return [last]
    steps = max(1, round(math.log2(last / first)))
    return [first * (last / first) ** (index / steps) for index in range(steps + 1)]


def _sharing(name: str, records: list[TimingRecord]) -> list[TimingRecord]:
    """The ranked records that have this phase. The first is its baseline."""
    return [each for each in records if each.row.is_ranked and name in each.rounds]


def _is_baseline(record: TimingRecord, records: list[TimingRecord]) -> bool:
    return any(_sharing(name, records)[0] is record for name in record.rounds)


def with_open_order(records: list[TimingRecord]) -> list[TimingRecord]:
    """The ranked records that are close to another in some phase, and their baseline."""
    ranked = [each for each in records if each.row.is_ranked]
    close = [each for each in ranked if _is_close_to_another(each, ranked)]
    return [x for x in ranked if close and (x in close or _is_baseline(x, ranked))]


def _is_close_to_another(record: TimingRecord, records: list[TimingRecord]) -> bool:
    for name in record.rounds:
        for other in _sharing(name, records):
            if other is record:
                continue
            interval = ratio_between(record, other, name).interval
            if interval is None or (interval[0] < _CLEAR_GAP and interval[1] > 1 / _CLEAR_GAP):
                return True
    return False


def resolution_of(record: TimingRecord, records: list[TimingRecord]) -> float:
    """The widest ± among a ranked record's ratios, as a share.

    In a phase that no other backend has, it is the ± of the time.
    """
    widths = [0.0]
    for name in record.rounds:
        baseline, *others = _sharing(name, records)
        ratio = ratio_between(record, baseline, name)
        widths.append(_longer_side(ratio if others else record.time(name)))
    return max(widths)


def _longer_side(estimate: Estimate) -> float:
    if estimate.interval is None:
        return math.inf
    low, high = estimate.interval
    return max(estimate.value - low, high - estimate.value) / estimate.value


def needs_more_rounds(record: TimingRecord, records: list[TimingRecord], resolution: float) -> bool:
    """Whether a record is a baseline, has a ratio wider than `resolution`, or is still tied."""
    if not record.row.is_ranked:
        return False
    # After a failure, the new baseline may have left. Later rounds would then pair with nothing.
    if any(len(_sharing(x, records)[0].rounds[x]) < len(record.rounds[x]) for x in record.rounds):
        return False
    if _is_baseline(record, records) or resolution_of(record, records) > resolution:
        return True
    ranges = [rank_range(record, _sharing(name, records), name) for name in record.rounds]
    return any(best < worst for best, worst in ranges)
