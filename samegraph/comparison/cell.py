"""Verifies an old model and new ones on each backend, and times them all in the same rounds."""

import time
from dataclasses import dataclass, replace

from samegraph.comparison.output_store import OutputStore
from samegraph.comparison.speed import is_settled
from samegraph.enums import Status
from samegraph.execution.session import BackendSession
from samegraph.measurements.measurement import Stage
from samegraph.results.records import Row
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import Estimate
from samegraph.stats.ranking import TimingRecord, fill_phases, ratio_between
from samegraph.stats.rounds import MIN_ROUNDS, Goal, round_ms
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.cells.timing import TimingCell

# Without --time-limit, the rounds may go on until the comparison has taken `_TOTAL_SECONDS`, which
# leaves time to finish within a minute. A model that is slow to verify still gets `_MIN_SECONDS`.
_TOTAL_SECONDS, _MIN_SECONDS = 50.0, 15.0


@dataclass(frozen=True)
class SessionPair:
    """The old and the new model on one backend."""

    label: str
    old: BackendSession
    new: BackendSession

    @property
    def is_ok(self) -> bool:
        """Whether neither model has failed."""
        return self.old.row.status == self.new.row.status == Status.OK

    def ratios(self) -> dict[str, Estimate]:
        """The new time over the old, for each phase that both have been timed in."""
        old, new = self.old.record, self.new.record
        return {
            phase: ratio_between(new, old, phase) for phase in old.rounds if phase in new.rounds
        }

    def needs_more_rounds(self, threshold: float) -> bool:
        """Whether both models work, and the verdict of some phase is not settled yet."""
        return self.is_ok and not all(is_settled(x, threshold) for x in self.ratios().values())


class ComparisonCell(TimingCell):
    """Times an old model and new ones until every verdict is settled, or the time is up."""

    def __init__(
        self, runs: dict[str, PreparedRun], outputs: OutputStore, threshold: float, began: float
    ) -> None:
        """`runs` are the models by name, the old one first. `began` is by `time.monotonic`."""
        old = runs["old"]
        mode = old.modes[0]
        self._outputs, self._threshold, self._began = outputs, threshold, began
        self._runs = runs
        self._backends = old.context.config.backends_for(mode)
        self._sides: dict[str, str] = {}
        """Each session's model, by a label that names it, as in progress messages."""
        every = []
        for backend in self._backends:
            for side in runs:
                every.append(replace(backend, label=f"{backend.label} [{side}]"))
                self._sides[every[-1].label] = side
        config = replace(old.context.config, backends=every)
        super().__init__(replace(old, context=replace(old.context, config=config)), mode)

    def _sessions_of(self, side: str) -> list[BackendSession]:
        return [x for x in self._sessions if self._sides[x.backend.label] == side]

    def pairs(self, side: str) -> list[SessionPair]:
        """The sessions of the old model and of this new one, for each backend."""
        sides = zip(self._backends, self._sessions_of("old"), self._sessions_of(side), strict=True)
        return [SessionPair(backend.label, old, new) for backend, old, new in sides]

    def rows(self) -> list[Row]:
        """The rows of one model after another. Each model is a cell that is ranked apart."""
        rows = []
        for side in self._runs:
            sessions = self._sessions_of(side)
            for backend, session in zip(self._backends, sessions, strict=True):
                session.row.label, session.row.cell = backend.label, side
                session.row.matmul_flops_per_second = self._matmul_rate
                if session.has_failed:
                    session.record.rounds.clear()
            fill_phases([session.record for session in sessions])
            rows += [session.row for session in sessions]
        return rows

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        return BackendSession(self._runs[self._sides[backend.label]].context, backend, self._mode)

    def _goal(self, group: list[BackendSession]) -> Goal | None:
        pairs = [pair for side in self._runs if side != "old" for pair in self.pairs(side)]
        pairs = [pair for pair in pairs if pair.old in group and pair.new in group]
        if not pairs:  # the models do not fit in memory together, or one has failed
            return None

        def still_open() -> list[TimingRecord]:
            unsettled = [pair for pair in pairs if pair.needs_more_rounds(self._threshold)]
            return [session.record for pair in unsettled for session in (pair.old, pair.new)]

        seconds = self._config.time_limit or self._default_seconds(group)
        return Goal(seconds, lambda: not still_open(), lambda record: record in still_open())

    def _default_seconds(self, group: list[BackendSession]) -> float:
        """The default time limit. Even the slowest model gets enough rounds for an interval."""
        left = self._began + _TOTAL_SECONDS - time.monotonic()
        return max(left, _MIN_SECONDS, MIN_ROUNDS * round_ms(group) / 1000)

    def _measure(self, stage: Stage, session: BackendSession) -> None:
        super()._measure(stage, session)
        if stage == Stage.AFTER_ROUNDS and "inference" in session.record.rounds:
            self._after_rounds(session, "reading of the outputs", self._read_outputs)

    def _read_outputs(self, session: BackendSession) -> None:
        self._outputs.collect(session, self._sides[session.backend.label])
