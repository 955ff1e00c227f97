"""The cells of `latency`, which take enough calls for percentiles."""

import math

from samegraph.config.options import LatencyOptions
from samegraph.enums import Mode, Verdict
from samegraph.execution.round_timer import RoundTimer
from samegraph.execution.session import BackendSession
from samegraph.results.records import Row
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import time_of
from samegraph.stats.percentiles import clearly_exceeds, percentiles
from samegraph.stats.ranking import rank_range
from samegraph.stats.rounds import MIN_ROUNDS, ROUND_MS
from samegraph.tables.formatting import duration, figure
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.cells.timing import TimingCell
from samegraph.workloads.recommendation import (
    describe_task,
    inference_of,
    is_outdone,
    meeting_bound,
    task_of,
)

# The default number of calls, which is a little more than p99 needs.
_CALLS_FOR_P99 = 400
# By default those calls are made only if they take the fastest backend less than the first time,
# in ms. Otherwise a backend makes calls for the second.
_LONGEST_FOR_P99_MS, _WITHOUT_P99_MS = 48_000, 3_000
_ALL_BUT_BATCH = ("label", "threads", "precision", "transfers")
_OUTDONE = "another configuration meets the bound with a higher throughput"
_NO_P99 = "the time ran out before there were enough calls for a p99. Raise --time-limit."


def default_calls(step_ms: float, fastest_ms: float) -> float:
    """How many calls a backend makes, given its time and the fastest backend's in the warm-up.

    It may take twice the limit, so that a noisy warm-up does not leave one of two equally fast
    backends without a p99.
    """
    is_affordable = _CALLS_FOR_P99 * max(fastest_ms, step_ms / 2) <= _LONGEST_FOR_P99_MS
    return _CALLS_FOR_P99 if is_affordable else _WITHOUT_P99_MS / step_ms


class LatencyCell(TimingCell):
    """A timing cell in which every backend makes enough calls for percentiles."""

    def rows(self) -> list[Row]:
        rows = super().rows()
        for row in rows:
            for phase in (row.phases or {}).values():
                phase.percentiles = percentiles(phase.samples_ms)
        return rows

    @property
    def _may_leave_early(self) -> bool:
        return False

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        session = super()._new_session(backend)
        # Switch backends seldom, since the calls just after a switch would lengthen the tail.
        session.block_ms = ROUND_MS
        return session

    def _min_calls(self, session: BackendSession, rounds: int) -> int:
        step_ms = max(session.step_ms.values())
        fastest_ms = min(ms for each in self._sessions for ms in each.step_ms.values())
        calls = self._config.options[LatencyOptions].samples or default_calls(step_ms, fastest_ms)
        return max(math.ceil(calls / rounds), super()._min_calls(session, rounds))


class LatencySearchCell(LatencyCell):
    """One batch size and number of threads in the search of `--latency-bound`.

    All backends get a few short rounds. Only those that could still be recommended go on to make
    enough calls for a p99.
    """

    def __init__(self, run: PreparedRun, mode: Mode, bound_ms: float) -> None:
        super().__init__(run, mode)
        self._bound_ms = bound_ms
        self._sessions = [x for x in self._sessions if not self._is_ruled_out(x)]

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        session = super()._new_session(backend)
        session.row.latency_bound_ms = self._config.options[LatencyOptions].latency_bound
        session.row.latency_task = describe_task(self._config, session.row.batch_size)
        return session

    def _earlier_rows(self, row: Row) -> list[Row]:
        """The candidates of earlier cells that compete with this one."""
        return [x for x in self._results.rows if x.phases and task_of(x) == task_of(row)]

    def _is_ruled_out(self, session: BackendSession) -> bool:
        """Whether this configuration was too slow even at a smaller batch size. If so, say so."""
        row = session.row
        for other in self._earlier_rows(row):
            is_same = all(getattr(row, x) == getattr(other, x) for x in _ALL_BUT_BATCH)
            interval = inference_of(other).ci_ms
            is_too_slow = interval is not None and interval[0] > self._bound_ms
            if is_same and is_too_slow and other.batch_size < row.batch_size:
                self._results.warn(
                    f"{row.model}: {row.label} with --threads {row.threads} was not tried above"
                    f" batch {other.batch_size}, where its median already exceeds the bound."
                )
                return True
        return False

    def _why_dropped(self, session: BackendSession) -> str | None:
        row, rounds = session.row, session.record.rounds["inference"]
        if not row.is_ranked or row.parity.verdict != Verdict.PASS:
            return "it is not verified and ranked"
        if clearly_exceeds(rounds, self._bound_ms):
            return "too many calls exceed the bound"
        meeting = meeting_bound(self._earlier_rows(row))
        if meeting and is_outdone(row, rounds, meeting[0]):
            return _OUTDONE
        return None

    def _run_planned(self, timer: RoundTimer, group: list[BackendSession], rounds: int) -> None:
        for session in group:
            session.min_calls = 1
        timer.run(group, MIN_ROUNDS)
        waiting = []
        for session in (x for x in group if not x.has_failed):
            if reason := self._why_dropped(session):
                self._show_trial(session, f"dropped, since {reason}")
            else:
                waiting.append(session)
        # Try the fastest first. A slower backend matters only if they all miss the bound.
        while waiting:
            records = [session.record for session in waiting]
            ranks = {x: rank_range(x.record, records, "inference")[0] for x in waiting}
            best = min(ranks.values())
            waiting = [session for session, rank in ranks.items() if rank > best]
            fastest = [session for session, rank in ranks.items() if rank == best]
            if self._any_meets_bound(timer, fastest, max(rounds - MIN_ROUNDS, MIN_ROUNDS)):
                break
            for session in waiting:
                session.record.shared_rounds = len(session.record.rounds["inference"])
        for session in waiting:
            self._show_trial(session, f"dropped, since {_OUTDONE}")

    def _any_meets_bound(self, timer: RoundTimer, group: list[BackendSession], rounds: int) -> bool:
        """Make enough calls for a p99 in this many more rounds, and show each backend's."""
        samples = self._config.options[LatencyOptions].samples
        wanted = max(_CALLS_FOR_P99, samples or 0, self._timing.num_batches or 0)
        round_ms = 0.0
        for session in group:
            left = wanted - sum(map(len, session.record.rounds["inference"]))
            session.min_calls = max(1, math.ceil(left / rounds))
            round_ms += max(ROUND_MS, session.min_calls * max(session.step_ms.values()))
        timer.run(group, rounds, f", about {duration(rounds * round_ms / 1000)}")
        is_met = False
        for session in (x for x in group if not x.has_failed):
            p99 = percentiles(session.record.rounds["inference"])["p99"]
            if p99 is None:
                session.row.undecided = True
                self._results.warn(f"{self._config}, {session.row.label}: {_NO_P99}")
            elif p99.ms <= self._bound_ms:
                is_met = True
                self._show_trial(session, f"p99 {figure(p99.ms)} ms meets the bound")
            else:
                self._show_trial(session, f"p99 {figure(p99.ms)} ms misses the bound")
        return is_met

    def _show_trial(self, session: BackendSession, outcome: str) -> None:
        row, ms = session.row, time_of(session.record.rounds["inference"]).value
        speed = f"median {figure(ms)} ms, {figure(1000 * row.batch_size / ms)} samples/s"
        self._run.context.progress.note(f"{self._config}, {row.label}: {speed}; {outcome}")
