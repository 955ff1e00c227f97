"""The order, ranks and ratios of a cell's backends, as tables, plots and findings show them."""

from dataclasses import dataclass

from samegraph.results.records import Phase, Row
from samegraph.tables.grouping import Group, timed_rows


@dataclass(frozen=True)
class RankedTime:
    """One backend's time in one phase, with a rank and a ratio that agree with that time."""

    row: Row
    phase: Phase
    best_rank: int
    worst_rank: int
    ratio: float | None
    """Its median over the baseline's."""
    ratio_ci: list[float] | None

    @property
    def rank(self) -> str:
        """The rank as text: `1`, or `2-3` if a tie leaves it open."""
        if self.best_rank == self.worst_rank:
            return str(self.best_rank)
        return f"{self.best_rank}-{self.worst_rank}"

    @property
    def is_baseline(self) -> bool:
        """Whether the ratios are relative to this backend."""
        return self.row.label == self.phase.baseline


def ranked_times(group: Group, name: str) -> list[RankedTime]:
    """The ranked rows that have this phase, the fastest first.

    In older result files, ranks and ratios come from ratios within rounds, and can disagree with
    the medians. The medians decide, and the range of ranks and the ratio's interval are widened to
    include them.
    """
    pairs = timed_rows(group, name)
    phases = [phase for _, phase in pairs]
    medians = {row.label: phase.median_ms for row, phase in pairs}
    found = []
    for place, (row, phase) in enumerate(pairs, start=1):
        best = min(place, phase.rank or 1)
        worst = max(place, phase.worst_rank or _estimated_worst_rank(place, phases))
        ratio, interval = phase.ratio, phase.ratio_ci
        if phase.baseline in medians:
            ratio = phase.median_ms / medians[phase.baseline]
            interval = interval and [min(interval[0], ratio), max(interval[1], ratio)]
        found.append(RankedTime(row, phase, best, worst, ratio, interval))
    return found


def _estimated_worst_rank(place: int, phases: list[Phase]) -> int:
    """The worst rank of the phase at `place` in the order of times, for a file that lacks it.

    A backend of rank N is detectably slower than N - 1 others, taken to be the N - 1 fastest.
    """
    slower = sum((other.rank or 1) > place for other in phases[place:])
    return max(phases[place - 1].rank or 1, len(phases) - slower)
