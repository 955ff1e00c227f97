"""Computes the scaling efficiency of replicas, and the cost of their all-reduce."""

from statistics import median

from samegraph.enums import Status
from samegraph.stats.intervals import Estimate, median_with_interval, time_of
from samegraph.stats.ranking import TimingRecord, ratio_between


def fill_scaling(
    record: TimingRecord, single: TimingRecord, independent: TimingRecord | None
) -> None:
    """Fill the row's `scaling` by comparing its times with those of two other runs.

    `single` is one replica with the same batch and threads. `independent` is the same replicas
    without all-reduce.
    """
    row, scaling = record.row, record.row.scaling
    if not (scaling and row.phases):
        return
    # A row with replicas has exactly one phase.
    ((name, phase),) = row.phases.items()
    scaling.samples_per_second_per_replica = phase.samples_per_second / row.replicas
    if row.status != Status.OK:
        return
    if _was_timed(single, name):
        efficiency = ratio_between(single, record, name)
        scaling.one_replica_ms = time_of(single.rounds[name]).value
        scaling.efficiency, scaling.efficiency_ci = efficiency.value, efficiency.interval
    if independent and _was_timed(independent, name):
        added = _time_difference(record, independent, name)
        scaling.independent_ms = time_of(independent.rounds[name]).value
        scaling.communication_ms, scaling.communication_ci_ms = added.value, added.interval


def _was_timed(record: TimingRecord, name: str) -> bool:
    return record.row.status == Status.OK and name in record.rounds


def _time_difference(record: TimingRecord, other: TimingRecord, name: str) -> Estimate:
    # The same `turn` means that the two were timed interleaved, so their rounds pair up.
    if record.turn == other.turn:
        pairs = zip(record.rounds[name], other.rounds[name], strict=True)
        return median_with_interval([median(own) - median(theirs) for own, theirs in pairs])
    own, theirs = time_of(record.rounds[name]), time_of(other.rounds[name])
    interval = None
    if own.interval and theirs.interval:
        interval = [own.interval[0] - theirs.interval[1], own.interval[1] - theirs.interval[0]]
    return Estimate(own.value - theirs.value, interval)
