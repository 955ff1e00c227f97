"""Verifies two models on each backend, and times both in the same rounds."""

import time
from dataclasses import dataclass, replace

from samegraph.comparison.speed import is_settled
from samegraph.enums import Status
from samegraph.execution.session import BackendSession
from samegraph.graph.model import Arrays
from samegraph.graph.store import load_arrays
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
    """Times an old and a new model until every verdict is settled, or the time is up."""

    def __init__(self, old: PreparedRun, new: PreparedRun, threshold: float, began: float) -> None:
        """`began` is when the comparison started, by `time.monotonic`."""
        mode = old.modes[0]
        self._threshold, self._began = threshold, began
        self._backends = old.context.config.backends_for(mode)
        self._runs: dict[str, PreparedRun] = {}
        """Each session's run, by a label that says which model it has, as in progress messages."""
        both = []
        for backend in self._backends:
            for side, run in (("old", old), ("new", new)):
                both.append(replace(backend, label=f"{backend.label} [{side}]"))
                self._runs[both[-1].label] = run
        self.outputs: dict[BackendSession, Arrays] = {}
        """The outputs of each timed inference program."""
        config = replace(old.context.config, backends=both)
        super().__init__(replace(old, context=replace(old.context, config=config)), mode)

    def pairs(self) -> list[SessionPair]:
        """The two sessions of each backend."""
        sides = zip(self._backends, self._sessions[::2], self._sessions[1::2], strict=True)
        return [SessionPair(backend.label, old, new) for backend, old, new in sides]

    def rows(self) -> list[Row]:
        """The old model's rows and then the new one's, as two cells that are ranked apart."""
        for pair in self.pairs():
            pair.old.row.label = pair.new.row.label = pair.label
        for session in self._sessions:
            session.row.matmul_flops_per_second = self._matmul_rate
            if session.has_failed:
                session.record.rounds.clear()
        rows = []
        for side, sessions in (("old", self._sessions[::2]), ("new", self._sessions[1::2])):
            fill_phases([session.record for session in sessions])
            for session in sessions:
                session.row.cell = side
                rows.append(session.row)
        return rows

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        return BackendSession(self._runs[backend.label].context, backend, self._mode)

    def _goal(self, group: list[BackendSession]) -> Goal | None:
        pairs = [pair for pair in self.pairs() if pair.old in group and pair.new in group]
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
        folder = self._runs[session.backend.label].scratch
        self.outputs[session] = load_arrays(session.rpc().store_outputs(str(folder)), folder)
