"""The cell of `latency`, which takes enough calls for percentiles."""

import math

from samegraph.config.options import LatencyOptions
from samegraph.execution.session import BackendSession
from samegraph.results.records import Row
from samegraph.run_config import BackendSpec
from samegraph.stats.percentiles import percentiles
from samegraph.stats.rounds import ROUND_MS
from samegraph.workloads.cells.timing import TimingCell

# The default number of calls, which is a little more than p99 needs.
_CALLS_FOR_P99 = 400
# By default a backend makes those calls only if they take less than the first time, in ms.
# Otherwise it makes calls for the second.
_LONGEST_FOR_P99_MS, _WITHOUT_P99_MS = 30_000, 3_000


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
        calls: float = _CALLS_FOR_P99
        if samples := self._config.options[LatencyOptions].samples:
            calls = samples
        elif calls * step_ms > _LONGEST_FOR_P99_MS:
            calls = _WITHOUT_P99_MS / step_ms
        return max(math.ceil(calls / rounds), super()._min_calls(session, rounds))
