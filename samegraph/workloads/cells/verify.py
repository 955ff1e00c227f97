"""The cell of `verify`."""

from contextlib import ExitStack

from samegraph.distributed.replicated_session import new_session
from samegraph.enums import Mode, Status
from samegraph.execution.host_memory import check_parity_of, start_those_that_fit
from samegraph.results.records import Row
from samegraph.workloads.cells.cell import Cell, PreparedRun


class VerifyCell(Cell):
    """Runs the parity gate on as many backends at a time as memory allows."""

    def __init__(self, run: PreparedRun, mode: Mode) -> None:
        self._config = run.context.config
        backends = self._config.backends_for(mode)
        self._sessions = [new_session(run.context, x, mode, run.hosts) for x in backends]

    def run(self) -> None:
        # A session with replicas brings a companion: one replica alone, which is verified too.
        waiting = [each for session in self._sessions for each in session.with_companions]
        with ExitStack() as opened:
            for session in waiting:
                opened.callback(session.close)
            while waiting:
                # On a GPU, check one at a time, since a check's memory is not known beforehand.
                started = start_those_that_fit([waiting.pop(0)] if self._config.on_gpu else waiting)
                check_parity_of(started)
                for session in started:
                    session.release()

    def rows(self) -> list[Row]:
        return [x.row for x in self._sessions if x.is_checked or x.row.status != Status.OK]
