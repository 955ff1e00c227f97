"""Verifies one release, and times it against the baseline release."""

from dataclasses import replace
from typing import Any

from samegraph.comparison.speed import verdict_of
from samegraph.enums import PHASES, SpeedVerdict, Status, Verdict
from samegraph.execution.session import BackendSession
from samegraph.results.bisection import Outcome, Trial
from samegraph.results.records import Row
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import Estimate
from samegraph.stats.ranking import ratio_between
from samegraph.stats.rounds import MIN_ROUNDS, Goal, round_ms
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.cells.timing import TimingCell
from samegraph.workloads.cells.verify import VerifyCell

_SECONDS_PER_RELEASE = 60.0
_OUTCOMES = {SpeedVerdict.SLOWER: Outcome.SLOWER, SpeedVerdict.UNDECIDED: Outcome.UNDECIDED}


def with_config(run: PreparedRun, **changes: Any) -> PreparedRun:
    """The same run with these fields of its config changed."""
    config = replace(run.context.config, **changes)
    return replace(run, context=replace(run.context, config=config))


def verified(run: PreparedRun, backend: BackendSpec) -> Row:
    """Run the parity gate on one backend."""
    cell = VerifyCell(with_config(run, backends=[backend], is_timed=False), run.modes[0])
    cell.run()
    return cell.rows()[0]


def trial_of(release: str, row: Row) -> Trial:
    """The outcome of a release, by its verdict alone."""
    if row.parity.verdict == Verdict.FAIL:
        return Trial(release=release, outcome=Outcome.WRONG, detail=row.parity.detail or "")
    if row.status == Status.OK and row.parity.verdict == Verdict.PASS:
        return Trial(release=release, outcome=Outcome.GOOD)
    detail = row.problem or f"unverified: {row.parity.detail}"
    return Trial(release=release, outcome=Outcome.SKIPPED, detail=detail)


def fails_on_the_model(row: Row) -> bool:
    """Whether the release crashed on the model or refused it."""
    has_started = row.version is not None
    return has_started and row.status in (Status.CRASHED, Status.UNSUPPORTED)


def timed(
    run: PreparedRun, release: str, baseline: BackendSpec, backend: BackendSpec, threshold: float
) -> tuple[Trial, Row]:
    """Verify a release, and time it in the same rounds as the baseline."""
    cell = _SlowdownCell(with_config(run, backends=[baseline, backend]), threshold)
    cell.run()
    old, new = cell.rows()
    trial = trial_of(release, new)
    if trial.outcome != Outcome.GOOD:
        return trial, new
    if old.problem:
        detail = f"{old.label} could not be timed beside it: {old.problem}"
        return replace(trial, outcome=Outcome.SKIPPED, detail=detail), new
    ratio = cell.ratio()
    outcome = _OUTCOMES.get(verdict_of(ratio, threshold), Outcome.GOOD)
    return replace(trial, outcome=outcome, ratio=ratio.value, ratio_ci=ratio.interval), new


class _SlowdownCell(TimingCell):
    """Times two backends until their ratio is clearly above or below the threshold."""

    def __init__(self, run: PreparedRun, threshold: float) -> None:
        super().__init__(run, run.modes[0])
        self._threshold = threshold

    def ratio(self) -> Estimate:
        """The second backend's time over the first's, for an inference or a whole iteration."""
        old, new = (session.record for session in self._sessions)
        phases = [x for x in PHASES[self._mode] if x in old.rounds and x in new.rounds]
        return ratio_between(new, old, phases[-1])

    def _goal(self, group: list[BackendSession]) -> Goal | None:
        if len(group) < 2:  # one has failed, or they do not fit in memory together
            return None

        def is_decided() -> bool:
            return verdict_of(self.ratio(), self._threshold) != SpeedVerdict.UNDECIDED

        default = max(_SECONDS_PER_RELEASE, MIN_ROUNDS * round_ms(group) / 1000)
        return Goal(self._config.time_limit or default, is_decided)
