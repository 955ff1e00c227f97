"""Turns the rounds of a cell's backends into times, ratios, ranks and ties."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, geometric_mean

from samegraph.enums import PHASES
from samegraph.results.records import Phase, Row
from samegraph.stats.intervals import (
    ERROR,
    Estimate,
    containing,
    paired_ratio,
    time_of,
    unpaired_ratio,
)

# The standard deviation of the ratio of two processes that run the same program. No number of
# rounds reveals it.
_PROCESS_DEVIATION = 0.005
# On a GPU, another layout must be faster by this factor to replace the default.
_MIN_GPU_SPEEDUP = 1.03
_PHASE_ORDER = [name for names in PHASES.values() for name in names]


@dataclass(eq=False)
class TimingRecord:
    """A row and its timings so far."""

    row: Row
    rounds: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each phase, the time of every call in ms, in one list per round."""
    turn: int = 0
    """Records with the same number were timed interleaved, so their rounds pair up."""
    processes: int = 1
    """How many fresh workers the rounds came from."""
    shared_rounds: int | None = None
    """If set, only this many of its first rounds were interleaved with all the others'."""
    looks: int = 1
    """At how many points the rounds could have been stopped. These share the interval's error."""

    def time(self, name: str) -> Estimate:
        """The time of a phase, with an interval that allows for early stopping."""
        return time_of(self.rounds[name], ERROR / self.looks)


def fill_phases(records: list[TimingRecord]) -> None:
    """Fill each row's `phases` from its timings. The first ranked row is the baseline.

    A row is ranked if its status is ok, and none of its operators fell back from a GPU to the CPU.
    """
    ranked = [record for record in records if record.row.is_ranked]
    for record in records:
        record.row.baseline = ranked[0].row.label if ranked else None
        names = sorted(record.rounds, key=_PHASE_ORDER.index)
        record.row.phases = {name: _phase(record, name, ranked) for name in names}


def _phase(record: TimingRecord, name: str, ranked: list[TimingRecord]) -> Phase:
    time = record.time(name)
    if not record.row.is_ranked:
        return _unranked_phase(record, name, time)
    compared = [other for other in ranked if name in other.rounds]
    baseline = compared[0]
    ratio = ratio_between(record, baseline, name)
    if len(compared) > 1:
        time = containing(ratio.value * _baseline_ms(compared, name), time.interval)
    phase = _unranked_phase(record, name, time)
    phase.baseline, phase.ratio, phase.ratio_ci = baseline.row.label, ratio.value, ratio.interval
    phase.rank, phase.worst_rank = rank_range(record, compared, name)
    phase.tied = phase.worst_rank > phase.rank
    return phase


def _unranked_phase(record: TimingRecord, name: str, time: Estimate) -> Phase:
    replicas = record.row.replicas
    return Phase(
        median_ms=time.value,
        ci_ms=time.interval,
        samples_per_second=1000 * replicas * record.row.batch_size / time.value,
        batches_per_second=1000 / time.value,
        flops_per_second=1000 * replicas * record.row.flops.get(name, 0) / time.value or None,
        samples_ms=record.rounds[name],
    )


def _baseline_ms(compared: list[TimingRecord], name: str) -> float:
    """The time of the first record, as all the records' medians and ratios imply it.

    Each reported time is this times a ratio, so that times and ratios cannot disagree.
    """
    return geometric_mean(
        time_of(each.rounds[name]).value / ratio_between(each, compared[0], name).value
        for each in compared
    )


def rank_range(record: TimingRecord, compared: list[TimingRecord], name: str) -> tuple[int, int]:
    """A record's best and worst possible rank in a phase, among records that include it.

    All pairs share the 5% error (Bonferroni), so that the whole order is right 95% of the time.
    """
    best, worst = 1, len(compared)
    for other in compared:
        if other is record:
            continue
        interval = ratio_between(record, other, name, math.comb(len(compared), 2)).interval
        if interval and interval[0] > 1:
            best += 1
        elif interval and interval[1] < 1:
            worst -= 1
    return best, worst


def process_margin(processes: int, error: float = ERROR) -> float:
    """The part of a ratio's ± that comes from differences between processes, as a share."""
    return NormalDist().inv_cdf(1 - error / 2) * _PROCESS_DEVIATION / math.sqrt(processes)


def ratio_between(record: TimingRecord, other: TimingRecord, name: str, pairs: int = 1) -> Estimate:
    """One record's time over another's in a phase.

    The interval allows for variation between processes, for early stopping, and for being one of
    `pairs` comparisons.
    """
    own, theirs = record.rounds[name], other.rounds[name]
    margin = 0 if record is other else process_margin(record.processes, ERROR / pairs)
    error = ERROR / max(record.looks, other.looks)
    if record.turn == other.turn:
        shared = record.shared_rounds or other.shared_rounds
        return paired_ratio(own[:shared], theirs[:shared], error / pairs, margin)
    ratio = unpaired_ratio(own, theirs, error)
    if ratio.interval is None:
        return ratio
    low, high = ratio.interval
    return Estimate(ratio.value, [low / (1 + margin), high * (1 + margin)])


def faster_layout(formats: Sequence[str], times: Mapping[str, float], on_cpu: bool) -> str:
    """Choose the layout with the lowest time.

    On a GPU the layouts are timed one after the other, so the default, `formats[0]`, wins a near
    tie.
    """
    usual = formats[0]
    best = min(times, key=times.__getitem__, default=usual)
    if not on_cpu and usual in times and times[usual] < _MIN_GPU_SPEEDUP * times[best]:
        return usual
    return best
