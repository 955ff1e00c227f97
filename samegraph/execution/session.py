"""One backend in one mode: its worker, and the row that tells what became of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from samegraph.backends.catalogue import RunnerSpec
from samegraph.config.identity import Identity, of_machine, of_target
from samegraph.config.run_config import BackendSpec
from samegraph.distributed.replica_group import ReplicaGroup
from samegraph.errors import Failure, OptimizerFault, OutOfMemory, Unsupported
from samegraph.execution.context import RunContext, start_backend
from samegraph.execution.host_memory import estimated_bytes
from samegraph.execution.layout_cache import recall_trial, remember_trial, trial_file
from samegraph.execution.parity_check import ParityCheck
from samegraph.execution.rows import apply_verdict, new_row
from samegraph.execution.verdict_cache import recall, verdict_file
from samegraph.ipc.process import Worker
from samegraph.measurements.memory import MemoryPass
from samegraph.monitoring.nvml import NvmlGpu
from samegraph.parity.findings import load_failure
from samegraph.plugins import whole_code_digest
from samegraph.results.measures import Memory
from samegraph.results.records import Parity
from samegraph.stats.ranking import TimingRecord
from samegraph.system.limits import available_memory
from samegraph.worker.timing.clock import Samples
from samegraph.worker.timing.layouts import faster_layout

_NOT_RANKED = "its times include that work and the copies, and are not ranked."


class BackendSession:
    def __init__(
        self,
        context: RunContext,
        backend: BackendSpec,
        mode: str,
        service: str = "worker.backend_service",
    ) -> None:
        self._context, self._config, self.backend = context, context.config, backend
        self._prepared, self._service = context.prepared.for_mode(mode), service
        self._worker: Worker | ReplicaGroup | None = None
        self._check: ParityCheck | None = None
        self.step_ms: dict[tuple[str, ...], float] = {}
        self.least_calls = 1
        """In each block."""
        self.peak_bytes = 0
        self._layout: str | None = None
        """Once it is chosen, for all later workers."""
        self.gpus: list[NvmlGpu] = []
        """The GPUs to ask after each block whether they were throttled."""
        self.has_failed = self._is_abandoned = False
        self.row = new_row(context.config, self._prepared, backend.name, backend.label, mode)
        self.row.named = backend.named
        self.record = TimingRecord(self.row)

    @property
    def is_running(self) -> bool:
        return self._worker is not None

    @property
    def is_checked(self) -> bool:
        return self.row.parity != Parity()

    @property
    def title(self) -> str:
        return f"{self.row.label} ({self.row.mode})"

    @property
    def company(self) -> list["BackendSession"]:
        """All that must run for its row, in the order in which they start."""
        return [self]

    @property
    def data_format(self) -> str:
        return self._formats[0]

    @property
    def interpreter(self) -> str:
        return self._started.worker.python

    @property
    def _engine(self) -> RunnerSpec:
        return self.backend.definition.runners[self.row.mode]

    @property
    def _on_gpu(self) -> bool:
        return self._config.device.kind != "cpu"

    @property
    def _is_cold_start(self) -> bool:
        """On a GPU, a later worker finds what the first has compiled in the caches on disk."""
        return not (self._on_gpu and "first_call" in self.row.startup_seconds)

    def measure_memory(self, searches: bool) -> None:
        memory = MemoryPass(self._context, self.backend, self.row.mode)
        with self.failure_into_row():
            self.row.memory = memory.measure(self._prepared)
        if searches and self.row.status in ("ok", OutOfMemory.status):
            self.row.max_batch = memory.search(self.row.memory)

    def start(self) -> None:
        """Start a worker, and build the program if it is to be timed."""
        with self.failure_into_row():
            self._details = self._start()
            if self._config.timing:
                usual, is_first = self._formats[0], self.row.data_format is None
                try:
                    self._build()
                except OptimizerFault:
                    if check := self.pending_check():  # which names the nodes
                        check()
                    raise
                if self.row.memory and is_first and self._formats[0] != usual:
                    memory = MemoryPass(self._context, self.backend, self.row.mode)
                    with self._off_the_gpu():
                        self.row.memory = memory.measure(self._prepared, self._formats[0])
            else:
                self.peak_bytes = estimated_bytes(self._prepared.graph)
            self._record_framework()

    def _restart(self) -> None:
        self.close()
        self._details = self._start()
        if self._config.timing:
            self._build()

    @contextmanager
    def _off_the_gpu(self) -> Iterator[None]:
        """Leave a GPU to another worker meanwhile: it may have no room, or take one process."""
        if self._on_gpu:
            self.close()
        yield
        if self._on_gpu:
            self._restart()

    def pending_check(self) -> Callable[[], None] | None:
        """What is left of the gate once the cache has been asked. It may run in another thread.

        On a GPU it closes the worker, since frameworks keep the memory that the check took.
        """
        config, row = self._config, self.row
        if not self.is_running or config.gate == "off" or self.is_checked:
            return None
        file, remembered = self._recalled()
        if remembered:
            row.parity = remembered
            return None
        self._check = ParityCheck(self._context, self.backend, row, file)
        return partial(self._run_check, self._check)

    def _recalled(self) -> tuple[Path, Parity | None]:
        file = verdict_file(self._program_identity() | {"layout": self._formats[0]})
        is_known = self._config.gate == "cached" and self._prepared.identity is not None
        return file, recall(file) if is_known else None

    def _program_identity(self) -> Identity:
        """All that the program depends on, but for its layout."""
        config, row = self._config, self.row
        plugins = (self.backend.definition.converter, self._engine.plugin)
        return {
            **of_target(config.target, config.device, row.mode == "train"),
            **of_machine(self._context.results.environment),
            "driver": self._context.results.environment.get("driver"),
            "--mode": row.mode,
            "graph": row.graph,
            "inputs": self._prepared.identity,
            "framework": self._details,
            "plug-ins": plugins,
            "samegraph": whole_code_digest(*plugins),
        }

    def warm_up(self, is_needed: bool = True) -> None:
        """Unless it `is_needed` for the length of a step, only if the user has asked for it."""
        calls = self._config.warm_up_calls
        if self.is_running and (is_needed or calls):
            with self.failure_into_row():
                steps = self.call("warm_up", (calls or 0) * self._config.timeout, calls=calls or 1)
                self.step_ms = {tuple(phases): step for phases, step in steps}

    def abandon(self) -> None:
        """End the call that another thread is waiting in, without blaming the backend."""
        self._is_abandoned = True
        if worker := self._worker:
            worker.kill()
        if self._check:
            self._check.abandon()

    def block(self, phases: tuple[str, ...]) -> Samples:
        samples: Samples = {}
        if self.is_running:
            with self.failure_into_row():
                step_ms, calls = self.step_ms[phases], self.least_calls
                samples = self.call(
                    "block", calls * step_ms / 1000, phases=phases, step_ms=step_ms, calls=calls
                )
        reasons = [reason for gpu in self.gpus for reason in gpu.throttle_reasons()]
        self.row.throttled_by = [*dict.fromkeys(self.row.throttled_by + reasons)]
        return samples

    def learn(self, count: int, crc: int) -> Any:
        """Up to `count` steps on the loader's batches."""
        return self.call("learn", count=count, crc=crc)

    def note_peak_memory(self) -> None:
        self.row.memory = Memory(**self.call("peak_memory"))

    def sum_up(self) -> None:
        """Add to its row what follows from its phases."""

    def finish(self) -> None:
        if self.is_running:
            with self.failure_into_row():
                self.call("finish")

    def afterwards(self, what: str, measure: Callable[[], None]) -> None:
        """A further measurement, whose failure must not cost the times."""
        if not (self.is_running and self.row.status == "ok"):
            return
        try:
            measure()
        except Unsupported as error:
            self.row.missing_phases[what] = str(error)
        except Failure as error:
            self.close()
            where = f"{self._config}, {self.title}"
            self._context.results.errors.append(f"{where}: the {what} failed: {error}")

    def retire(self) -> None:
        """Close the worker, unless it can serve the next mode."""
        config = self._config
        later = config.modes[config.modes.index(self.row.mode) + 1 :]
        runners = self.backend.definition.runners
        is_wanted = bool(later) and self.is_running and runners.get(later[0]) == self._engine
        # Frameworks keep a card's memory, and --repeats promises fresh workers.
        is_allowed = config.device.kind == "cpu" and not (
            config.timing and config.timing.repeats > 1
        )
        if is_wanted and is_allowed and self.row.status == "ok":
            with self.failure_into_row():
                self._context.pool.keep(self.row.label, self._started, self.call("unload"))
                self._worker = None
        self.close()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _start(self) -> dict[str, Any]:
        config, row = self._config, self.row
        self.say("starting")
        started = self._started = self._context.pool.take(row.label) or start_backend(
            self._context.launcher,
            self.backend,
            row.mode,
            config.device,
            config.target,
            config.timeout,
            self._service,
        )
        self._worker = started.worker
        for reason in started.passed_over:
            self._context.warn(f"{row.label} ran in its cached environment, because {reason}")
        row.version, row.framework = started.details["version"], self._engine.framework.name
        details = dict(started.details)
        seconds = details.pop("import_seconds")
        if config.timing and self._is_cold_start:
            row.startup_seconds["import"] = seconds
        formats = self._prepared.load_into(started.worker, row.mode, self._layout)
        self._formats: list[str] = [self._layout] if self._layout else formats
        return details

    def _build(self) -> None:
        row = self.row
        trial = trial_file(self._program_identity() | {"--transfers": row.transfers})
        may_recall = self._config.gate != "afresh"
        if may_recall and len(self._formats) > 1 and (times := recall_trial(trial, self._formats)):
            row.data_format_ms = times
            self._formats = [faster_layout(self._formats, times, not self._on_gpu)]
        self.say("converting" if len(self._formats) == 1 else "converting, in each layout")
        built = self.call(
            "build",
            self._prepared.tracing_seconds * len(self._formats),
            transfers=row.transfers,
            formats=self._formats,
            free_bytes=available_memory(),
        )
        is_cold = built["chosen"] == self._formats[0]
        self._layout, self._formats = built["chosen"], [built["chosen"]]
        if times := built["data_format_ms"]:
            row.data_format_ms = times
            remember_trial(trial, times)
        if not is_cold and self._config.timing and self._config.timing.latency:
            self._restart()  # the other layout has done part of what a cold start must do
            return
        if self._is_cold_start:
            row.startup_seconds |= built["seconds"]
            if built["caveat"]:
                self._context.warn(f"{row.label} ({row.mode}): {built['caveat']}")
        self.row.data_format, self.row.missing_phases = built["data_format"], built["missing"]
        self.peak_bytes, row.cpu_operators = built["peak_bytes"], built["cpu_operators"]
        if row.cpu_operators:
            listed = ", ".join(row.cpu_operators)
            self._context.warn(f"{row.label} ({row.mode}) ran {listed} on the CPU: {_NOT_RANKED}")

    def _run_check(self, check: ParityCheck) -> None:
        self.say("checking parity")
        with self.failure_into_row():
            passes_in_fp32 = True
            if check.needs_fp32:
                with self._off_the_gpu():
                    passes_in_fp32 = check.passes_in_fp32(self._formats[0])
            if passes_in_fp32:
                assert isinstance(self._worker, Worker)
                check.run(self._worker)
            self._record_framework()
        if self._on_gpu:
            self.close()

    def _record_framework(self) -> None:
        described = self._details | self.call("cuda_libraries")
        known = self._context.results.environment.setdefault("frameworks", {})
        if (earlier := known.get(self.row.framework, described).get("version")) != self.row.version:
            self._context.warn(f"Earlier cells ran {self.row.framework} {earlier}.")
        known[self.row.framework] = described

    def say(self, doing: str) -> None:
        self._context.progress.step(f"{self.title}: {doing}")

    def call(self, method: str, expected_seconds: float = 0, /, **arguments: Any) -> Any:
        assert self._worker is not None
        return self._worker.call(method, expected_seconds, **arguments)

    @contextmanager
    def failure_into_row(self) -> Iterator[None]:
        try:
            yield
        except Failure as error:
            self.close()
            if self._is_abandoned:
                return
            self.has_failed = True
            if isinstance(error, OptimizerFault):
                is_named = self.row.parity.part == "load"
                apply_verdict(self.row, self.row.parity if is_named else load_failure(error))
            elif self.row.status == "mismatch":  # the likely cause, and it names the node
                self.row.reason = f"{self.row.reason}; afterwards, {error}"
            else:
                self.row.status, self.row.reason = error.status, str(error)
