"""What replicas gain over one, and what their exchange costs."""

from statistics import median

from samegraph.enums import Status
from samegraph.stats.intervals import Estimate, median_with_interval, time_of
from samegraph.stats.ranking import TimingRecord, ratio_between


def fill_scaling(record: TimingRecord, solo: TimingRecord, apart: TimingRecord | None) -> None:
    """`solo` is one replica with the same batch and threads; `apart` exchanges nothing."""
    row, scaling = record.row, record.row.scaling
    if not (scaling and row.phases):
        return
    ((name, phase),) = row.phases.items()
    scaling.samples_per_second_per_replica = phase.samples_per_second / row.replicas
    if row.status != Status.OK:
        return
    if _is_sound(solo, name):
        efficiency = ratio_between(solo, record, name)
        scaling.one_replica_ms = time_of(solo.rounds[name]).value
        scaling.efficiency, scaling.efficiency_ci = efficiency.value, efficiency.interval
    if apart and _is_sound(apart, name):
        added = _excess(record, apart, name)
        scaling.independent_ms = time_of(apart.rounds[name]).value
        scaling.communication_ms, scaling.communication_ci_ms = added.value, added.interval


def _is_sound(record: TimingRecord, name: str) -> bool:
    return record.row.status == Status.OK and name in record.rounds


def _excess(record: TimingRecord, other: TimingRecord, name: str) -> Estimate:
    if record.turn == other.turn:
        pairs = zip(record.rounds[name], other.rounds[name], strict=True)
        return median_with_interval([median(own) - median(theirs) for own, theirs in pairs])
    own, theirs = time_of(record.rounds[name]), time_of(other.rounds[name])
    interval = None
    if own.interval and theirs.interval:
        interval = [own.interval[0] - theirs.interval[1], own.interval[1] - theirs.interval[0]]
    return Estimate(own.value - theirs.value, interval)
