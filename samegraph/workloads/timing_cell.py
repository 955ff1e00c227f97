"""One model, batch size and mode, on all the chosen backends."""

import math
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

from samegraph.config.run_config import Timing
from samegraph.distributed.replicated_session import new_session
from samegraph.errors import OutOfMemory
from samegraph.execution.context import RunContext
from samegraph.execution.gpu_memory import (
    Footprint,
    groups_that_fit,
    is_exclusive,
    measure_footprint,
)
from samegraph.execution.host_memory import checks_at_once, fits_one_more
from samegraph.execution.session import BackendSession
from samegraph.files.decoding import decoded
from samegraph.measurements.energy import (
    measure_energy,
    warn_of_other_gpu_processes,
    warn_of_throttling,
)
from samegraph.measurements.mlperf import run_scenario
from samegraph.monitoring.cpu_steal import CpuStealMonitor
from samegraph.monitoring.nvml import open_gpus
from samegraph.results.measures import Profile
from samegraph.results.records import Row
from samegraph.stats.intervals import LEAST_ROUNDS_FOR_INTERVAL
from samegraph.stats.percentiles import percentiles
from samegraph.stats.ranking import fill_phases
from samegraph.stats.rounds import calls_per_block, default_rounds, run_round
from samegraph.system.devices import Device
from samegraph.system.limits import throttled_periods
from samegraph.worker.drift_probe_service import DriftProbe

CUT_SHORT = "were cut short, before the check that outputs and weights had stayed finite."
_THROTTLED = (
    "The CPU quota paused the workers while they were timed, so the times hold those pauses."
    " Lower --threads, or raise the quota."
)
_NOISY_WIDTH = 0.2
_GPU_MATMUL_SIDE = 4096


def _check(sessions: list[BackendSession]) -> None:
    checks = [check for session in sessions if (check := session.pending_check())]
    with ThreadPoolExecutor(checks_at_once(sessions)) as pool:
        try:
            for running in [pool.submit(check) for check in checks]:
                running.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for session in sessions:
                session.abandon()
            raise


def _with_company(sessions: Iterable[BackendSession]) -> list[BackendSession]:
    return [session for session in sessions for session in session.company]


@contextmanager
def _watching_gpus(devices: list[Device], group: list[BackendSession]) -> Iterator[None]:
    with open_gpus(devices) as gpus:
        try:
            for session in group:
                session.gpus = gpus
            yield
        finally:
            for session in group:
                session.gpus = []


def _profile(session: BackendSession) -> None:
    session.say("profiling")
    session.row.profile = decoded(Profile, session.call("profile"), "profile", [])


class TimingCell:
    def __init__(self, context: RunContext, mode: str) -> None:
        self._context, self._mode = context, mode
        self._sessions = [
            new_session(context, backend, mode) for backend in context.config.backends_for(mode)
        ]
        self._shuffler = random.Random(context.config.target.seed)
        self._on_gpu = context.config.device.kind != "cpu"
        self._turns = 0
        self._why_apart = "did not fit in memory together"
        self._matmul_rate: float | None = None

    def run(self) -> None:
        try:
            if timing := self._context.config.timing:
                self._time(timing)
            else:
                self._verify()
        finally:
            for session in _with_company(self._sessions):
                session.close()

    def rows(self) -> list[Row]:
        """Those with something to tell, which after an interruption may not be all."""
        timing = self._context.config.timing
        is_timed = timing is not None
        told = [
            session
            for session in self._sessions
            if session.row.status != "ok"
            or (session.record.rounds if is_timed else session.is_checked)
        ]
        if is_timed:
            for session in _with_company(told):
                if session.has_failed:
                    session.record.rounds.clear()
            fill_phases([session.record for session in told])
            for session in told:
                session.sum_up()
            self._warn_of_weak_numbers([session.row for session in told])
        for session in told:
            session.row.matmul_flops_per_second = self._matmul_rate
            for phase in (session.row.phases or {}).values():
                phase.percentiles = (
                    percentiles(phase.samples_ms) if timing and timing.latency else None
                )
        return [session.row for session in told]

    def _verify(self) -> None:
        waiting = _with_company(self._sessions)
        while waiting:
            if self._on_gpu:  # what a check takes of its memory is not known beforehand
                admitted = [waiting.pop(0)]
                admitted[0].start()
            else:
                admitted = self._admit(waiting)
            _check(admitted)
            for session in admitted:
                session.retire()

    def _time(self, timing: Timing) -> None:
        warn_of_other_gpu_processes(self._context)
        for session in self._sessions * timing.memory:
            session.measure_memory(timing.max_batch)
        waiting = _with_company(x for x in self._sessions if not x.has_failed)
        crowded_out = []
        for group in self._gpu_groups(waiting) if self._on_gpu else [waiting]:
            while group:
                admitted = self._admit(group)
                running = {session for session in admitted if session.is_running}
                self._take_turn(admitted, timing)
                crowded_out += [x for x in admitted if running - {x} and self._may_pass_alone(x)]
        for place, failed in enumerate(self._sessions):
            if any(session in crowded_out for session in failed.company):
                self._run_again_alone(place, timing)
        if len({c.record.turn for c in _with_company(self._sessions) if not c.has_failed}) > 1:
            self._context.warn(
                f"The {self._mode} workers {self._why_apart}, so they ran in turn:"
                " a drift in the machine's speed may show as a difference between them."
            )

    def _may_pass_alone(self, session: BackendSession) -> bool:
        """On a GPU it has run alone before, and a full one gives errors of many kinds."""
        return session.has_failed if self._on_gpu else session.row.status == OutOfMemory.status

    def _gpu_groups(self, sessions: list[BackendSession]) -> list[list[BackendSession]]:
        """Try each alone on the GPU, and group the survivors, whatever order they were named in."""
        footprints = {session: self._try_alone(session) for session in sessions}
        ordered = sorted((x for x in sessions if not x.has_failed), key=lambda x: x.title)
        devices = self._context.config.devices
        if is_exclusive(devices):
            self._why_apart = "cannot share a GPU in exclusive mode"
        elif not all(footprints[session] for session in ordered):
            self._why_apart = "may not fit on the GPU together, whose memory NVML did not tell"
        return groups_that_fit(devices, {session: footprints[session] for session in ordered})

    def _try_alone(self, session: BackendSession) -> Footprint | None:
        """Choose its layout, measure its memory, and take it through the gate."""

        def start() -> None:
            session.start()
            session.warm_up()

        footprint = measure_footprint(self._context.config.devices, start)
        _check([session])
        session.close()
        return footprint

    def _run_again_alone(self, place: int, timing: Timing) -> None:
        failed = self._sessions[place]
        alone = self._sessions[place] = new_session(self._context, failed.backend, self._mode)
        alone.row.memory, alone.row.max_batch = failed.row.memory, failed.row.max_batch
        for session in alone.company:
            if self._on_gpu:
                self._try_alone(session)
            if not session.has_failed:
                session.start()
                self._take_turn([session], timing)

    def _admit(self, waiting: list[BackendSession]) -> list[BackendSession]:
        admitted: list[BackendSession] = []
        while waiting and fits_one_more([session for session in admitted if session.is_running]):
            admitted.append(waiting.pop(0))
            admitted[-1].start()
        return admitted

    def _take_turn(self, admitted: list[BackendSession], timing: Timing) -> None:
        self._turns += 1
        rounds = timing.rounds
        for repeat in range(timing.repeats):
            for session in admitted:
                session.record.turn, session.record.processes = self._turns, repeat + 1
                if repeat and not session.has_failed:
                    session.start()
            _check(admitted)
            for session in admitted:
                session.warm_up()
            group = [session for session in admitted if not session.has_failed]
            if not group:
                return
            rounds = rounds or default_rounds(group)
            if latency := timing.latency:
                for session in group:
                    step_ms, total = max(session.step_ms.values()), rounds * timing.repeats
                    session.least_calls = calls_per_block(latency.samples, total, step_ms)
            for session in group:
                wanted = math.ceil(
                    (self._context.config.least_calls or 1) / (rounds * timing.repeats)
                )
                session.least_calls = max(session.least_calls, wanted)
            self._run_rounds(group, rounds)
            if repeat == timing.repeats - 1:
                self._measure_further(group, timing)
            for session in group:
                session.retire()

    def _run_rounds(self, group: list[BackendSession], rounds: int) -> None:
        progress, config = self._context.progress, self._context.config
        log = self._context.launcher.logs / "yardstick.log"
        try:
            with (
                closing(DriftProbe(config.target.threads, log)) as probe,
                progress.measuring(f"Timing {rounds} rounds ({self._mode})", rounds),
                _watching_gpus(config.devices, group),
            ):
                watch = CpuStealMonitor()
                throttled_before = throttled_periods()
                for _ in range(rounds):
                    run_round(group, self._shuffler)
                    measured = probe.measure()
                    for session in group:
                        session.row.yardstick_ms += measured
                    progress.round_done()
            if config.device.kind == "cpu" and (warning := watch.warning()):
                self._context.warn(warning)
            if throttled := throttled_periods() - throttled_before:
                self._context.warn(_THROTTLED)
            for session in group:
                session.row.throttled_periods += throttled
                warn_of_throttling(self._context, session, session.row.throttled_by)
                session.finish()
        except KeyboardInterrupt:
            if any(session.record.rounds for session in group):
                self._context.warn(f"The {self._mode} rounds {CUT_SHORT}")
            raise
        is_like_yardstick = config.device.kind == "cpu" and config.target.precision == "fp32"
        if is_like_yardstick and (times := group[0].row.yardstick_ms):
            self._matmul_rate = max(1000 * probe.flops / min(times), self._matmul_rate or 0)

    def _measure_further(self, group: list[BackendSession], timing: Timing) -> None:
        context, latency = self._context, timing.latency
        for session in group:
            if timing.energy and session in self._sessions:
                session.afterwards(
                    "energy", partial(measure_energy, context, session, timing.seconds)
                )
            if latency and latency.scenario:
                scenario = partial(run_scenario, context, session, latency, timing.seconds)
                session.afterwards("scenario", scenario)
            if timing.profile:
                session.afterwards("profile", partial(_profile, session))
            runners = session.backend.definition.runners
            is_alone_on_a_card = self._on_gpu and session.row.replicas == 1
            if is_alone_on_a_card and runners[self._mode] == runners["infer"]:
                session.afterwards("matrix product", partial(self._multiply, session))

    def _multiply(self, session: BackendSession) -> None:
        with suppress(OutOfMemory):
            rate = session.call("matmul_rate", side=_GPU_MATMUL_SIDE)
            self._matmul_rate = max(rate, self._matmul_rate or 0)

    def _warn_of_weak_numbers(self, rows: list[Row]) -> None:
        phases = [phase for row in rows for phase in (row.phases or {}).values()]
        if any(phase.ci_ms is None for phase in phases):
            self._context.warn(
                f"Intervals take {LEAST_ROUNDS_FOR_INTERVAL} rounds; with fewer, all is a tie."
            )
        if any(p.ci_ms and p.ci_ms[1] - p.ci_ms[0] > _NOISY_WIDTH * p.median_ms for p in phases):
            self._context.warn(
                f"The machine is noisy: some intervals are wider than {_NOISY_WIDTH:.0%} of their"
                " median. Close other programs, or raise --rounds."
            )
