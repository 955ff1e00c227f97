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


def _check(members: list[BackendSession]) -> None:
    checks = [check for member in members if (check := member.pending_check())]
    with ThreadPoolExecutor(checks_at_once(members)) as pool:
        try:
            for running in [pool.submit(check) for check in checks]:
                running.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for member in members:
                member.abandon()
            raise


def _with_company(sessions: Iterable[BackendSession]) -> list[BackendSession]:
    return [member for session in sessions for member in session.company]


@contextmanager
def _watching_gpus(devices: list[Device], group: list[BackendSession]) -> Iterator[None]:
    with open_gpus(devices) as cards:
        try:
            for member in group:
                member.cards = cards
            yield
        finally:
            for member in group:
                member.cards = []


def _profile(member: BackendSession) -> None:
    member.say("profiling")
    member.row.profile = decoded(Profile, member.call("profile"), "profile", [])


class TimingCell:
    def __init__(self, context: RunContext, mode: str) -> None:
        self._context, self._mode = context, mode
        self._sessions = [
            new_session(context, choice, mode) for choice in context.config.choices_for(mode)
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
            for member in _with_company(self._sessions):
                member.close()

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
            for member in _with_company(told):
                if member.has_failed:
                    member.record.rounds.clear()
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
            for member in admitted:
                member.retire()

    def _time(self, timing: Timing) -> None:
        warn_of_other_gpu_processes(self._context)
        for session in self._sessions * timing.memory:
            session.measure_memory(timing.max_batch)
        waiting = _with_company(x for x in self._sessions if not x.has_failed)
        crowded_out = []
        for group in self._gpu_groups(waiting) if self._on_gpu else [waiting]:
            while group:
                admitted = self._admit(group)
                running = {member for member in admitted if member.is_running}
                self._take_turn(admitted, timing)
                crowded_out += [x for x in admitted if running - {x} and self._may_pass_alone(x)]
        for place, failed in enumerate(self._sessions):
            if any(member in crowded_out for member in failed.company):
                self._run_again_alone(place, timing)
        if len({c.record.turn for c in _with_company(self._sessions) if not c.has_failed}) > 1:
            self._context.warn(
                f"The {self._mode} workers {self._why_apart}, so they ran in turn:"
                " a drift in the machine's speed may show as a difference between them."
            )

    def _may_pass_alone(self, member: BackendSession) -> bool:
        """On a GPU it has run alone before, and a full one gives errors of many kinds."""
        return member.has_failed if self._on_gpu else member.row.status == OutOfMemory.status

    def _gpu_groups(self, members: list[BackendSession]) -> list[list[BackendSession]]:
        """Try each alone on the GPU, and group the survivors, whatever order they were named in."""
        footprints = {member: self._try_alone(member) for member in members}
        ordered = sorted((x for x in members if not x.has_failed), key=lambda x: x.title)
        devices = self._context.config.devices
        if is_exclusive(devices):
            self._why_apart = "cannot share a GPU in exclusive mode"
        elif not all(footprints[member] for member in ordered):
            self._why_apart = "may not fit on the GPU together, whose memory NVML did not tell"
        return groups_that_fit(devices, {member: footprints[member] for member in ordered})

    def _try_alone(self, member: BackendSession) -> Footprint | None:
        """Choose its layout, measure its memory, and take it through the gate."""

        def start() -> None:
            member.start()
            member.warm_up()

        footprint = measure_footprint(self._context.config.devices, start)
        _check([member])
        member.close()
        return footprint

    def _run_again_alone(self, place: int, timing: Timing) -> None:
        failed = self._sessions[place]
        alone = self._sessions[place] = new_session(self._context, failed.choice, self._mode)
        alone.row.memory, alone.row.max_batch = failed.row.memory, failed.row.max_batch
        for member in alone.company:
            if self._on_gpu:
                self._try_alone(member)
            if not member.has_failed:
                member.start()
                self._take_turn([member], timing)

    def _admit(self, waiting: list[BackendSession]) -> list[BackendSession]:
        admitted: list[BackendSession] = []
        while waiting and fits_one_more([member for member in admitted if member.is_running]):
            admitted.append(waiting.pop(0))
            admitted[-1].start()
        return admitted

    def _take_turn(self, admitted: list[BackendSession], timing: Timing) -> None:
        self._turns += 1
        rounds = timing.rounds
        for repeat in range(timing.repeats):
            for member in admitted:
                member.record.turn, member.record.processes = self._turns, repeat + 1
                if repeat and not member.has_failed:
                    member.start()
            _check(admitted)
            for member in admitted:
                member.warm_up()
            group = [member for member in admitted if not member.has_failed]
            if not group:
                return
            rounds = rounds or default_rounds(group)
            if latency := timing.latency:
                for member in group:
                    step_ms, total = max(member.step_ms.values()), rounds * timing.repeats
                    member.least_calls = calls_per_block(latency.samples, total, step_ms)
            for member in group:
                wanted = math.ceil(
                    (self._context.config.least_calls or 1) / (rounds * timing.repeats)
                )
                member.least_calls = max(member.least_calls, wanted)
            self._run_rounds(group, rounds)
            if repeat == timing.repeats - 1:
                self._measure_further(group, timing)
            for member in group:
                member.retire()

    def _run_rounds(self, group: list[BackendSession], rounds: int) -> None:
        progress, config = self._context.progress, self._context.config
        log = self._context.launcher.logs / "yardstick.log"
        try:
            with (
                closing(DriftProbe(config.target.threads, log)) as yardstick,
                progress.measuring(f"Timing {rounds} rounds ({self._mode})", rounds),
                _watching_gpus(config.devices, group),
            ):
                watch = CpuStealMonitor()
                throttled_before = throttled_periods()
                for _ in range(rounds):
                    run_round(group, self._shuffler)
                    measured = yardstick.measure()
                    for member in group:
                        member.row.yardstick_ms += measured
                    progress.round_done()
            if config.device.kind == "cpu" and (warning := watch.warning()):
                self._context.warn(warning)
            if throttled := throttled_periods() - throttled_before:
                self._context.warn(_THROTTLED)
            for member in group:
                member.row.throttled_periods += throttled
                warn_of_throttling(self._context, member, member.row.throttled_by)
                member.finish()
        except KeyboardInterrupt:
            if any(member.record.rounds for member in group):
                self._context.warn(f"The {self._mode} rounds {CUT_SHORT}")
            raise
        is_like_yardstick = config.device.kind == "cpu" and config.target.precision == "fp32"
        if is_like_yardstick and (times := group[0].row.yardstick_ms):
            self._matmul_rate = max(1000 * yardstick.flops / min(times), self._matmul_rate or 0)

    def _measure_further(self, group: list[BackendSession], timing: Timing) -> None:
        context, latency = self._context, timing.latency
        for member in group:
            if timing.energy and member in self._sessions:
                member.afterwards(
                    "energy", partial(measure_energy, context, member, timing.seconds)
                )
            if latency and latency.scenario:
                scenario = partial(run_scenario, context, member, latency, timing.seconds)
                member.afterwards("scenario", scenario)
            if timing.profile:
                member.afterwards("profile", partial(_profile, member))
            engines = member.choice.backend.engines
            is_alone_on_a_card = self._on_gpu and member.row.replicas == 1
            if is_alone_on_a_card and engines[self._mode] == engines["infer"]:
                member.afterwards("matrix product", partial(self._multiply, member))

    def _multiply(self, member: BackendSession) -> None:
        with suppress(OutOfMemory):
            rate = member.call("matmul_rate", side=_GPU_MATMUL_SIDE)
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
