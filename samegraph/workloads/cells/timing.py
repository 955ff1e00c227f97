"""The cell of `run` and `profile`, which times the backends in interleaved rounds.

A companion is an extra session without a row of its own, which a replicated backend is compared
with: one replica alone, or the replicas without the all-reduce.
"""

import math
import random
from collections.abc import Callable, Iterable
from contextlib import suppress

from samegraph.config.options import TimingOptions
from samegraph.distributed.replicated_session import new_session
from samegraph.enums import Mode, Precision, Status
from samegraph.errors import Failure, OutOfMemory, Unsupported
from samegraph.execution import gpu_memory
from samegraph.execution.gpu_warnings import warn_of_other_gpu_processes
from samegraph.execution.host_memory import check_parity_of, start_those_that_fit
from samegraph.execution.round_timer import RoundTimer, timing_rounds
from samegraph.execution.session import BackendSession
from samegraph.measurements.measurement import Stage
from samegraph.measurements.registry import requested_measurements
from samegraph.results.records import Phase, Row
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import MIN_ROUNDS_FOR_INTERVAL
from samegraph.stats.ranking import TimingRecord, fill_phases, process_margin
from samegraph.stats.rounds import MAX_ROUNDS, MIN_ROUNDS, Goal, default_rounds, round_ms
from samegraph.stats.stopping import needs_more_rounds, resolution_of, with_open_order
from samegraph.workloads.cells.cell import Cell, PreparedRun

CUT_SHORT = "were cut short, before the check that outputs and weights had stayed finite."
"""The end of the warning about interrupted rounds, by which `--resume` finds and drops it."""
# The time limit of one cell's rounds under `--resolution`, if none is given.
_RESOLUTION_SECONDS = 300
# Below this multiple of the margin for processes, more rounds hardly narrow an interval.
_NEAR_MARGIN = 1.25
# Warn of noise if an interval is wider than this share of its median.
_NOISY_WIDTH = 0.2
# The side of the square matrices whose product measures a GPU's peak FLOP/s.
_GPU_MATMUL_SIDE = 4096


def _with_companions(sessions: Iterable[BackendSession]) -> list[BackendSession]:
    return [each for session in sessions for each in session.with_companions]


def _has_resolution(records: list[TimingRecord], resolution: float) -> bool:
    return all(resolution_of(x, records) <= resolution for x in records if x.row.is_ranked)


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
            self._mark_undecided([session.record for session in self._sessions])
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
        """The fewest calls in each round, if there are this many rounds in all."""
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
        config, goal = self._config, self._goal(group)
        limit = goal.seconds if goal else config.time_limit or math.inf
        # Backends that are timed in turns, and `--repeats`, each get their share of the time.
        timed = [x for x in _with_companions(self._sessions) if not x.has_failed]
        seconds = limit * len(group) / len(timed) / self._timing.repeats
        try:
            with timing_rounds(self._run.context, group, self._shuffler, seconds) as timer:
                if goal:
                    timer.run_until(goal, group, rounds)
                else:
                    self._run_planned(timer, group, rounds)
            for session in group:
                session.check_finite()
        except KeyboardInterrupt:
            if any(session.record.rounds for session in group):
                self._results.warn(f"The {self._mode} rounds {CUT_SHORT}")
            raise
        # The drift probe multiplies fp32 matrices on the CPU. If the backends do too, take its
        # best time as the machine's peak FLOP/s.
        is_cpu_fp32 = not config.on_gpu and config.settings.precision == Precision.FP32
        if is_cpu_fp32 and (times := group[0].row.yardstick_ms):
            self._matmul_rate = max(1000 * timer.probe.flops / min(times), self._matmul_rate or 0)

    @property
    def _may_leave_early(self) -> bool:
        """Whether a backend may get fewer rounds than the others."""
        has_fixed_count = self._timing.rounds or self._timing.num_batches
        # Rounds pair up by their position, which a second repeat would shift.
        return not (has_fixed_count or self._timing.repeats > 1 or self._config.replication)

    def _run_planned(self, timer: RoundTimer, group: list[BackendSession], rounds: int) -> None:
        """Time the planned rounds. Backends whose rank is soon certain leave theirs to the rest."""
        if not self._may_leave_early:
            timer.run(group, rounds)
            return
        timer.run(group, MIN_ROUNDS)
        still_open = with_open_order([session.record for session in group])
        rest = [session for session in group if session.record in still_open] or group
        left_ms = (rounds - MIN_ROUNDS) * round_ms(group)
        timer.run(rest, min(round(left_ms / round_ms(rest)), MAX_ROUNDS - MIN_ROUNDS))

    def _goal(self, group: list[BackendSession]) -> Goal | None:
        """What the rounds go on for. With None, their number is fixed in advance."""
        if (resolution := self._timing.resolution_share) is None:
            return None
        records = [x.record for x in group if x in self._sessions]
        seconds = self._config.time_limit or _RESOLUTION_SECONDS
        # An earlier repeat need only reach its share of the precision.
        resolution *= math.sqrt(self._timing.repeats / group[0].record.processes)

        if any(x not in group and not x.has_failed for x in self._sessions):
            # A ratio to a backend that is timed in another turn has both times' errors.
            each = (resolution - process_margin(self._timing.repeats)) / 2
            return Goal(seconds, lambda: all(_has_resolution([x], each) for x in records))

        def needs(record: TimingRecord) -> bool:
            return not self._may_leave_early or needs_more_rounds(record, records, resolution)

        return Goal(seconds, lambda: _has_resolution(records, resolution), needs)

    def _mark_undecided(self, records: list[TimingRecord]) -> None:
        """Mark the rows that fell short of `--resolution`, and say by how much."""
        if (resolution := self._timing.resolution_share) is None:
            return
        widths = {x: resolution_of(x, records) for x in records if x.row.is_ranked}
        for record, width in widths.items():
            record.row.undecided = width > resolution
        if (widest := max(widths.values(), default=0)) > resolution:
            reached = f"±{widest:.1%}" if math.isfinite(widest) else "no interval"
            advice = "--time-limit"
            if len(widths) > 1 and resolution < _NEAR_MARGIN * process_margin(self._timing.repeats):
                advice = "--repeats, since two processes differ by about as much"
            self._results.warn(
                f"{self._config}, {self._mode}: the time ran out at {reached}, short of"
                f" --resolution {self._timing.resolution}. Raise {advice}."
            )

    def _measure(self, stage: Stage, session: BackendSession) -> None:
        """Collect the requested measurements of this stage. Companions get none."""
        for each in requested_measurements(self._config, stage):
            if session not in self._sessions or session.has_failed:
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
        can_infer = runners.get(self._mode) == runners[Mode.INFER]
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
                " median. Close other programs, or give --resolution."
            )
