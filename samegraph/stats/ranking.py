"""Turns the rounds of a cell's backends into times, ratios, ranks and ties."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from samegraph.results.records import Phase, Row
from samegraph.stats.intervals import Estimate, paired_ratio, time_of, unpaired_ratio

# A ratio's interval is widened by this share. Two processes that run the same program differ by
# about half of it, which no number of rounds reveals.
_PROCESS_SPREAD = 0.01
# On a GPU, another layout must be faster by this factor to replace the default.
_MIN_GPU_SPEEDUP = 1.03


@dataclass
class TimingRecord:
    """A row and its timings so far."""

    row: Row
    rounds: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each phase, the time of every call in ms, in one list per round."""
    turn: int = 0
    """Records with the same number were timed interleaved, so their rounds pair up."""
    processes: int = 1
    """How many fresh workers the rounds came from."""


def fill_phases(records: list[TimingRecord]) -> None:
    """Fill each row's `phases` from its timings. The first ranked row is the baseline.

    A row is ranked if its status is ok, and none of its operators fell back from a GPU to the CPU.
    """
    ranked = [record for record in records if record.row.is_ranked]
    for record in records:
        record.row.baseline = ranked[0].row.label if ranked else None
        record.row.phases = {name: _phase(record, name, ranked) for name in record.rounds}


def _phase(record: TimingRecord, name: str, ranked: list[TimingRecord]) -> Phase:
    time = time_of(record.rounds[name])
    replicas = record.row.replicas
    phase = Phase(
        median_ms=time.value,
        ci_ms=time.interval,
        samples_per_second=1000 * replicas * record.row.batch_size / time.value,
        batches_per_second=1000 / time.value,
        flops_per_second=1000 * replicas * record.row.flops.get(name, 0) / time.value or None,
        samples_ms=record.rounds[name],
    )
    if not record.row.is_ranked:
        return phase
    baseline = next(other for other in ranked if name in other.rounds)
    ratio = ratio_between(record, baseline, name)
    phase.baseline, phase.ratio, phase.ratio_ci = baseline.row.label, ratio.value, ratio.interval
    others = [other for other in ranked if other is not record and name in other.rounds]
    intervals = [ratio_between(record, other, name).interval for other in others]
    phase.rank = 1 + sum(interval is not None and interval[0] > 1 for interval in intervals)
    slower = sum(interval is not None and interval[1] < 1 for interval in intervals)
    phase.worst_rank = 1 + len(others) - slower
    phase.tied = any(interval is None or interval[0] <= 1 <= interval[1] for interval in intervals)
    return phase


def ratio_between(record: TimingRecord, other: TimingRecord, name: str) -> Estimate:
    """One record's time over another's in a phase, allowing for variation between processes."""
    compare = paired_ratio if record.turn == other.turn else unpaired_ratio
    ratio = compare(record.rounds[name], other.rounds[name])
    if ratio.interval is None or record is other:
        return ratio
    spread = 1 + _PROCESS_SPREAD / math.sqrt(record.processes)
    return Estimate(ratio.value, [ratio.interval[0] / spread, ratio.interval[1] * spread])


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
