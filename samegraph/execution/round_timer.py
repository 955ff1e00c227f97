"""Runs the rounds of one group of backends, and watches for what could distort their times."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from random import Random

from samegraph.execution.context import RunContext
from samegraph.execution.drift_probe import DriftProbe
from samegraph.execution.gpu_warnings import warn_of_throttling
from samegraph.execution.session import BackendSession
from samegraph.monitoring.cpu_steal import CpuStealMonitor
from samegraph.monitoring.nvml import NvmlGpu, open_gpus
from samegraph.results.records import Row
from samegraph.stats.rounds import Goal, round_ms, run_round
from samegraph.stats.stopping import planned_looks
from samegraph.system.limits import throttled_periods

_THROTTLED = (
    "The CPU quota paused the workers while they were timed, so the times hold those pauses."
    " Lower --threads, or raise the quota."
)


class RoundTimer:
    """Times rounds until a deadline. After each, the drift probe measures the machine's speed."""

    def __init__(
        self,
        context: RunContext,
        shuffler: Random,
        probe: DriftProbe,
        gpus: list[NvmlGpu],
        seconds: float,
    ) -> None:
        self._progress, self._shuffler, self._gpus = context.progress, shuffler, gpus
        self.probe = probe
        self._began, self._seconds = time.monotonic(), seconds
        self.rounds_done = 0
        self._last_round_seconds = 0.0

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def _has_time_for_a_round(self) -> bool:
        return not self.rounds_done or self._elapsed + self._last_round_seconds <= self._seconds

    def run(self, group: list[BackendSession], rounds: int, remark: str = "") -> None:
        """Time this many rounds, or as many as the time limit allows."""
        if not (group and rounds > 0 and self._has_time_for_a_round):
            return
        more = " more" if self.rounds_done else ""
        noun = "round" if rounds == 1 else "rounds"
        text = f"Timing {rounds}{more} {noun} ({group[0].row.mode}){remark}"
        with self._progress.measuring(text, rounds):
            for _ in range(rounds):
                if not self._has_time_for_a_round:
                    break
                began = self._elapsed
                run_round(group, self._shuffler, self._record_throttling)
                measured = self.probe.measure()
                for session in group:
                    # `yardstick_ms` is the stored name for the drift probe's times.
                    session.row.yardstick_ms += measured
                self.rounds_done += 1
                self._last_round_seconds = self._elapsed - began
                self._progress.round_done()

    def run_until(self, goal: Goal, group: list[BackendSession], first_rounds: int) -> None:
        """Time `first_rounds`, and then more, until the goal is reached at one of the looks."""
        looks = planned_looks(first_rounds * round_ms(group) / 1000, self._seconds)
        for session in group:
            session.record.looks = len(looks)
        self.run(group, first_rounds)
        for seconds in looks[1:]:
            if goal.is_reached():
                break
            group = [x for x in group if not x.has_failed and goal.needs(x.record)]
            if group:
                rounds = math.ceil(1000 * (seconds - self._elapsed) / round_ms(group))
                self.run(group, rounds, f", at most {self._seconds - self._elapsed:.0f} s left")

    def _record_throttling(self, row: Row) -> None:
        reasons = [reason for gpu in self._gpus for reason in gpu.throttle_reasons()]
        row.throttled_by = list(dict.fromkeys(row.throttled_by + reasons))


@contextmanager
def timing_rounds(
    context: RunContext, group: list[BackendSession], shuffler: Random, seconds: float
) -> Iterator[RoundTimer]:
    """Give a timer with this time limit. Afterwards, warn of lost CPU time and of throttling."""
    config, results = context.config, context.results
    log = context.launcher.logs / "drift-probe.log"
    with (
        closing(DriftProbe(config.settings.threads, log)) as probe,
        open_gpus(config.devices) as gpus,
    ):
        # Watch for CPU time lost to other virtual machines, or to a CPU quota.
        steal = CpuStealMonitor()
        throttled_before = throttled_periods()
        yield RoundTimer(context, shuffler, probe, gpus, seconds)
    if not config.on_gpu and (warning := steal.warning()):
        results.warn(warning)
    if throttled := throttled_periods() - throttled_before:
        results.warn(_THROTTLED)
    for session in group:
        session.row.throttled_periods += throttled
        warn_of_throttling(results, session.row.label, session.row.throttled_by)
