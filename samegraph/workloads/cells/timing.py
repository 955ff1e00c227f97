"""The cells of `run`, `profile` and `latency`, which time the backends in interleaved rounds.

A block is a series of consecutive timed calls on one backend. A round times one block of every
backend, in shuffled order. A companion is an extra session without a row of its own, which a
replicated backend is compared with: one replica alone, or the replicas without the all-reduce.
"""

import math
import random
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial

from samegraph.config.options import LatencyOptions, TimingOptions
from samegraph.distributed.replicated_session import new_session
from samegraph.enums import Mode, Precision, Status
from samegraph.errors import Failure, OutOfMemory, Unsupported
from samegraph.execution import gpu_memory
from samegraph.execution.drift_probe import DriftProbe
from samegraph.execution.gpu_warnings import warn_of_other_gpu_processes, warn_of_throttling
from samegraph.execution.host_memory import check_parity_of, start_those_that_fit
from samegraph.execution.session import BackendSession
from samegraph.measurements.measurement import Stage
from samegraph.measurements.registry import measurements_of
from samegraph.monitoring.cpu_steal import CpuStealMonitor
from samegraph.monitoring.nvml import NvmlGpu, open_gpus
from samegraph.results.records import Phase, Row
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import MIN_ROUNDS_FOR_INTERVAL
from samegraph.stats.percentiles import percentiles
from samegraph.stats.ranking import fill_phases
from samegraph.stats.rounds import calls_per_block, default_rounds, run_round
from samegraph.system.limits import throttled_periods
from samegraph.workloads.cells.cell import Cell, PreparedRun

CUT_SHORT = "were cut short, before the check that outputs and weights had stayed finite."
"""The end of the warning about interrupted rounds, by which `--resume` finds and drops it."""
_THROTTLED = (
    "The CPU quota paused the workers while they were timed, so the times hold those pauses."
    " Lower --threads, or raise the quota."
)
# Warn of noise if an interval is wider than this share of its median.
_NOISY_WIDTH = 0.2
# The side of the square matrices whose product measures a GPU's peak FLOP/s.
_GPU_MATMUL_SIDE = 4096


def _with_companions(sessions: Iterable[BackendSession]) -> list[BackendSession]:
    return [each for session in sessions for each in session.with_companions]


class TimingCell(Cell):
    """Checks and times all backends together, or one group after another if memory is short."""

    def __init__(self, run: PreparedRun, mode: Mode) -> None:
        self._run, self._mode = run, mode
        self._config, self._results = run.context.config, run.context.results
        self._timing = self._config.options[TimingOptions]
        self._sessions = [self._new_session(x) for x in self._config.backends_for(mode)]
        self._shuffler = random.Random(self._config.settings.seed)
        self._turns = 0
        """The number of groups that have been timed so far."""
        self._why_split = "did not fit in memory together"
        """The reason that the warning gives if there are several groups."""
        self._matmul_rate: float | None = None
        """The best FLOP/s of a plain matrix product, which is taken as the device's peak."""

    def run(self) -> None:
        try:
            self._time_all()
        finally:
            for session in _with_companions(self._sessions):
                session.close()

    def rows(self) -> list[Row]:
        reported = [x for x in self._sessions if x.row.status != Status.OK or x.record.rounds]
        for session in _with_companions(reported):
            if session.has_failed:
                session.record.rounds.clear()
        fill_phases([session.record for session in reported])
        for session in reported:
            session.finish_row()
            session.row.matmul_flops_per_second = self._matmul_rate
        rows = [session.row for session in reported]
        self._warn_of_wide_intervals([x for row in rows for x in (row.phases or {}).values()])
        return rows

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        return new_session(self._run.context, backend, self._mode, self._run.hosts)

    def _min_calls(self, session: BackendSession, rounds: int) -> int:
        """The fewest calls in each block, if there are this many rounds in all."""
        return math.ceil((self._config.settings.num_batches or 1) / rounds)

    def _time_all(self) -> None:
        warn_of_other_gpu_processes(self._results, self._config.devices)
        for session in self._sessions:
            self._measure(Stage.BEFORE_START, session)
        groups = [_with_companions(x for x in self._sessions if not x.has_failed)]
        if self._config.on_gpu:
            groups = self._groups_on_the_gpu(groups[0])
        # These sessions may have failed only because others took the memory.
        crowded_out = [session for group in groups for session in self._time_in_turns(group)]
        for index, failed in enumerate(self._sessions):
            if any(session in crowded_out for session in failed.with_companions):
                self._time_again_alone(index)
        # `turn` numbers the group that a session was timed in.
        if len({x.record.turn for x in _with_companions(self._sessions) if not x.has_failed}) > 1:
            self._results.warn(
                f"The {self._mode} workers {self._why_split}, so they ran in turn:"
                " a drift in the machine's speed may show as a difference between them."
            )

    def _groups_on_the_gpu(self, sessions: list[BackendSession]) -> list[list[BackendSession]]:
        """Run each session alone, and split those that pass into groups that fit on the GPU.

        They are sorted first, so that the groups do not depend on the order of `--backends`.
        """
        alone = {session: self._try_alone(session) for session in sessions}
        passed = sorted((x for x in sessions if not x.has_failed), key=lambda x: x.title)
        footprints = {session: alone[session] for session in passed}
        if gpu_memory.is_exclusive(self._config.devices):
            self._why_split = "cannot share a GPU in exclusive mode"
        elif not all(footprints.values()):
            self._why_split = "may not fit on the GPU together, whose memory NVML did not report"
        return gpu_memory.groups_that_fit(self._config.devices, footprints)

    def _try_alone(self, session: BackendSession) -> gpu_memory.Footprint | None:
        """With the GPU to itself, choose a session's layout, measure its memory, and verify it."""

        def start() -> None:
            session.start()
            session.warm_up()

        footprint = gpu_memory.measure_footprint(self._config.devices, start)
        check_parity_of([session])
        session.close()
        self._measure(Stage.AFTER_BUILD, session)
        return footprint

    def _time_in_turns(self, waiting: list[BackendSession]) -> list[BackendSession]:
        """Time the sessions in groups that fit in memory. Returns the failed ones to retry."""
        crowded_out = []
        while waiting:
            started = start_those_that_fit(waiting)
            running = {session for session in started if session.is_running}
            self._time_together(started)
            for session in started:
                # On a GPU, retry after any failure: the session has already passed alone, and a
                # GPU that is out of memory gives errors of many kinds.
                is_out_of_memory = session.row.status == Status.OUT_OF_MEMORY
                may_pass = session.has_failed if self._config.on_gpu else is_out_of_memory
                if may_pass and running - {session}:
                    crowded_out.append(session)
        return crowded_out

    def _time_again_alone(self, index: int) -> None:
        """Replace a failed session by a fresh one, and time it with no other backend running."""
        failed = self._sessions[index]
        alone = self._sessions[index] = self._new_session(failed.backend)
        alone.row.memory, alone.row.max_batch = failed.row.memory, failed.row.max_batch
        for session in alone.with_companions:
            if self._config.on_gpu:
                self._try_alone(session)
            if not session.has_failed:
                session.start()
                self._time_together([session])

    def _time_together(self, started: list[BackendSession]) -> None:
        """Verify, warm up and time one group of started sessions, `--repeats` times."""
        self._turns += 1
        rounds, repeats = self._timing.rounds, self._timing.repeats
        for repeat in range(repeats):
            for session in started:
                session.record.turn, session.record.processes = self._turns, repeat + 1
                # Each later repeat needs a fresh worker. On a GPU, `_try_alone` has already taken
                # the measurements that follow the build.
                if repeat and not session.has_failed:
                    session.start()
                elif not self._config.on_gpu:
                    self._measure(Stage.AFTER_BUILD, session)
            check_parity_of(started)
            for session in started:
                session.warm_up()
            group = [session for session in started if not session.has_failed]
            if not group:
                return
            rounds = rounds or default_rounds(group)
            for session in group:
                session.min_calls = self._min_calls(session, rounds * repeats)
            self._run_rounds(group, rounds)
            if repeat == repeats - 1:
                for session in group:
                    self._measure(Stage.AFTER_ROUNDS, session)
                    self._measure_gpu_matmul(session)
            for session in group:
                session.release()

    def _run_rounds(self, group: list[BackendSession], rounds: int) -> None:
        context, config = self._run.context, self._config
        log = context.launcher.logs / "drift-probe.log"
        try:
            with (
                # The drift probe times fixed work after each round, to show the machine's drift.
                closing(DriftProbe(config.settings.threads, log)) as probe,
                context.progress.measuring(f"Timing {rounds} rounds ({self._mode})", rounds),
                open_gpus(config.devices) as gpus,
            ):
                # Watch for CPU time lost to other virtual machines, or to a CPU quota.
                steal = CpuStealMonitor()
                throttled_before = throttled_periods()
                for _ in range(rounds):
                    run_round(group, self._shuffler, partial(_record_throttling, gpus))
                    measured = probe.measure()
                    for session in group:
                        # `yardstick_ms` is the stored name for the drift probe's times.
                        session.row.yardstick_ms += measured
                    context.progress.round_done()
            if not config.on_gpu and (warning := steal.warning()):
                self._results.warn(warning)
            if throttled := throttled_periods() - throttled_before:
                self._results.warn(_THROTTLED)
            for session in group:
                session.row.throttled_periods += throttled
                warn_of_throttling(self._results, session.row.label, session.row.throttled_by)
                session.check_finite()
        except KeyboardInterrupt:
            if any(session.record.rounds for session in group):
                self._results.warn(f"The {self._mode} rounds {CUT_SHORT}")
            raise
        # The drift probe multiplies fp32 matrices on the CPU. If the backends do too, take its
        # best time as the machine's peak FLOP/s.
        is_cpu_fp32 = not config.on_gpu and config.settings.precision == Precision.FP32
        if is_cpu_fp32 and (times := group[0].row.yardstick_ms):
            self._matmul_rate = max(1000 * probe.flops / min(times), self._matmul_rate or 0)

    def _measure(self, stage: Stage, session: BackendSession) -> None:
        """Collect the requested measurements of this stage. Companions get none."""
        for each in measurements_of(self._config.command):
            is_due = each.stage == stage and each.is_requested(self._config.options)
            if not is_due or session not in self._sessions or session.has_failed:
                continue
            if stage == Stage.AFTER_ROUNDS:
                self._after_rounds(session, each.name, each.collect)
            else:
                with session.recording_failure():
                    each.collect(session)

    def _after_rounds(
        self, session: BackendSession, name: str, collect: Callable[[BackendSession], None]
    ) -> None:
        """Take a measurement. If it fails, record the error, and keep the times in the row."""
        try:
            if session.is_running and session.row.status == Status.OK:
                collect(session)
        except Unsupported as error:
            session.row.missing_phases[name] = str(error)
        except Failure as error:
            session.close()
            where = f"{self._config}, {session.title}"
            self._results.errors.append(f"{where}: the {name} failed: {error}")

    def _measure_gpu_matmul(self, session: BackendSession) -> None:
        """Measure a GPU's peak FLOP/s in this backend, since the drift probe runs on the CPU."""

        def multiply(session: BackendSession) -> None:
            with suppress(OutOfMemory):
                rate = session.rpc().matmul_rate(_GPU_MATMUL_SIDE)
                self._matmul_rate = max(rate, self._matmul_rate or 0)

        runners = session.backend.definition.runners
        # The product is an inference program, so the worker's runner must be able to infer.
        can_infer = runners[self._mode] == runners[Mode.INFER]
        if self._config.on_gpu and session.row.replicas == 1 and can_infer:
            self._after_rounds(session, "matrix product", multiply)

    def _warn_of_wide_intervals(self, phases: list[Phase]) -> None:
        if any(phase.ci_ms is None for phase in phases):
            self._results.warn(
                f"Intervals need {MIN_ROUNDS_FOR_INTERVAL} rounds; with fewer, all backends tie."
            )
        if any(p.ci_ms and p.ci_ms[1] - p.ci_ms[0] > _NOISY_WIDTH * p.median_ms for p in phases):
            self._results.warn(
                f"The machine is noisy: some intervals are wider than {_NOISY_WIDTH:.0%} of their"
                " median. Close other programs, or raise --rounds."
            )


def _record_throttling(gpus: list[NvmlGpu], row: Row) -> None:
    reasons = [reason for gpu in gpus for reason in gpu.throttle_reasons()]
    row.throttled_by = list(dict.fromkeys(row.throttled_by + reasons))


class LatencyCell(TimingCell):
    """A timing cell that takes enough calls for percentiles, and times a true cold start."""

    def rows(self) -> list[Row]:
        rows = super().rows()
        for row in rows:
            for phase in (row.phases or {}).values():
                phase.percentiles = percentiles(phase.samples_ms)
        return rows

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        session = super()._new_session(backend)
        session.needs_cold_start = True
        return session

    def _min_calls(self, session: BackendSession, rounds: int) -> int:
        samples = self._config.options[LatencyOptions].samples
        for_percentiles = calls_per_block(samples, rounds, max(session.step_ms.values()))
        return max(for_percentiles, super()._min_calls(session, rounds))
