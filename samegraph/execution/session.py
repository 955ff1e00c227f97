"""One backend in one mode: its worker, and the row that records how it fared."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from samegraph.backends.definition import RunnerSpec
from samegraph.config.identity import Identity, of_machine
from samegraph.config.options import TimingOptions
from samegraph.config.settings import Use
from samegraph.enums import Mode, Status
from samegraph.errors import Failure, OptimizerFault
from samegraph.execution.context import RunContext, start_configured
from samegraph.execution.parity_check import ParityCheck
from samegraph.execution.program_cache import cache_file, cached_layout_times, cached_verdict
from samegraph.execution.rows import apply_verdict, new_row
from samegraph.files.cache import write_atomically
from samegraph.ipc.protocol import BACKEND_SERVICE, BackendService, ServiceModule, TrainingService
from samegraph.ipc.replies import TrainReply
from samegraph.parity.findings import load_failure
from samegraph.plugins import whole_code_digest
from samegraph.results.records import Parity
from samegraph.run_config import BackendSpec
from samegraph.stats.ranking import TimingRecord, faster_layout
from samegraph.stats.rounds import ROUND_MS, SHORT_BLOCK_MS, Samples, blocks_per_round
from samegraph.system.limits import available_memory

_NOT_RANKED = "its times include that work and the copies, and are not ranked."


class WorkerHandle(Protocol):
    """What a session needs of a `Worker`. A group of replicas' workers offers it too."""

    def rpc(self, expected_seconds: float = 0) -> Any:
        """A proxy of its service, for a call that is meant to take this long."""

    def kill(self) -> None:
        """End it at once, from any thread."""

    def close(self) -> None:
        """End it, and wait for that."""


class BackendSession:
    """Starts, checks and times one backend. Its failures go into `row`, and are not raised.

    On a GPU the worker is closed and started again between stages, to free the GPU's memory.
    """

    def __init__(
        self,
        context: RunContext,
        backend: BackendSpec,
        mode: Mode,
        service: ServiceModule[Any] = BACKEND_SERVICE,
    ) -> None:
        self.context, self.config, self.backend = context, context.config, backend
        self._service = service
        self._prepared = context.prepared.for_mode(mode)
        self._worker: WorkerHandle | None = None
        self._check: ParityCheck | None = None
        self._is_cancelled = False
        self.row = new_row(self.config, self._prepared, backend.name, backend.label, mode)
        self.row.named = backend.named
        self.row.started_alone = not self.config.starts_side_by_side
        self.row.engine_options = backend.engine_options(mode, self.config.device)
        self.record = TimingRecord(self.row)
        """The row's timings, round by round."""
        self.has_failed = False
        """Whether it can no longer run. A parity mismatch alone does not set this."""
        self.step_ms: dict[tuple[str, ...], float] = {}
        """Roughly what one call takes, for each sequence of phases that is timed together."""
        self.min_calls = 1
        """The fewest timed calls in each round."""
        # A GPU takes time to switch between processes, and replicas to fall into step.
        is_slow_to_switch = self.config.on_gpu or self.config.replication is not None
        self.block_ms = ROUND_MS if is_slow_to_switch else SHORT_BLOCK_MS
        """The shortest length of a timed block."""
        self.peak_bytes = 0
        """The worker's peak RAM, measured or estimated, which decides how many run at once."""
        self.layout: str | None = None
        """The layout that was chosen, which later workers use too."""
        self.usual_layout: str | None = None
        """The layout that the backend takes when it does not choose by timing."""
        self.has_timed_layouts = False
        """Whether it timed the layouts in this run, rather than finding their times cached."""

    @property
    def is_running(self) -> bool:
        """Whether it has a worker."""
        return self._worker is not None

    @property
    def is_checked(self) -> bool:
        """Whether the parity gate has given a verdict."""
        return self.row.parity != Parity()

    @property
    def title(self) -> str:
        """Its name in messages."""
        return f"{self.row.label} ({self.row.mode})"

    @property
    def with_companions(self) -> list["BackendSession"]:
        """This session and its companions, in the order in which they start.

        A companion is an extra session that replicas are compared with, such as one replica alone.
        """
        return [self]

    @property
    def _runner(self) -> RunnerSpec:
        runner = self.backend.definition.runner(self.row.mode)
        assert runner is not None
        return runner

    @property
    def _is_first_start(self) -> bool:
        """Whether to record this worker's start-up times.

        On a GPU only the first worker's times count: later ones find compiled kernels on disk.
        """
        return not (self.config.on_gpu and "first_call" in self.row.startup_seconds)

    def rpc(self, expected_seconds: float = 0) -> BackendService:
        """The running worker's service."""
        assert self._worker is not None
        return cast(BackendService, self._worker.rpc(expected_seconds))

    def training_rpc(self, expected_seconds: float = 0) -> TrainingService:
        """The running worker's service, for a session that was made with `TRAINING_SERVICE`."""
        return cast(TrainingService, self.rpc(expected_seconds))

    def provide(self, addon: tuple[str, str]) -> None:
        """Make an extra package importable in the worker. `addon` is (module, pip requirement)."""
        self.context.launcher.provide(addon, self._started.worker)

    def show_progress(self, doing: str) -> None:
        """Tell the user what this backend is doing."""
        self.context.progress.step(f"{self.title}: {doing}")

    def start(self) -> None:
        """Start a worker, and build the program if it is to be timed."""
        self.load()
        self.build()

    @property
    def estimated_bytes(self) -> int:
        """A rough figure for the worker's peak RAM, for use before anything has been built."""
        graph = self._prepared.graph
        file = self._prepared.ref.file
        weights = max(4 * graph.parameter_count, Path(file).stat().st_size if file else 0)
        # 512 MiB for the framework, and three copies of the weights and float32 activations.
        return 2**29 + 3 * (weights + 4 * graph.activation_count)

    def load(self) -> None:
        """Start a worker, and load the model's graph into it."""
        with self.recording_failure():
            self._start_worker()

    @property
    def builds_alone(self) -> bool:
        """Whether `build` chooses a layout or kernels by timing, so that nothing else may run."""
        chosen = self.row.engine_options
        if self.is_running and any(
            chosen.get(x.name) in x.autotuning for x in self._runner.options
        ):
            return True
        return self.is_running and len(self._layouts) > 1 and not self._cached_layout_times()

    @property
    def lacks_verdict(self) -> bool:
        """Whether the parity gate will have to run, whichever layout is chosen."""
        if not self.is_running or self.config.settings.no_verify:
            return False
        return not any(self._cached_verdict(layout)[1] for layout in self._layouts)

    def build(self) -> None:
        """Build the loaded program if it is to be timed. It may be called in another thread."""
        if not self.is_running:
            return
        with self.recording_failure():
            if self.config.is_timed:
                self._build_or_diagnose()
            else:
                self.peak_bytes = self.estimated_bytes
            self._record_framework()

    def pending_check(self) -> Callable[[], None] | None:
        """The parity check that is still to be run, if any. It may be called in another thread.

        On a GPU the check closes the worker, since frameworks keep the memory that it took.
        """
        if not self.is_running or self.config.settings.no_verify or self.is_checked:
            return None
        file, cached = self._cached_verdict(self._layouts[0])
        if cached:
            self.row.parity = cached
            return None
        self._check = ParityCheck(self.context, self.backend, self.row, file)
        return partial(self._run_check, self._check)

    def warm_up(self) -> None:
        """Run the program untimed, and note how long its steps take."""
        calls = self.config.settings.num_warmup_batches or 0
        if self.is_running:
            with self.recording_failure():
                # Extend the timeout, so that each warm-up call may take as long as any call.
                self.step_ms = self.rpc(calls * self.config.timeout).warm_up(calls or 1).step_ms

    def block(self, phases: tuple[str, ...]) -> Samples:
        """Time one block, a series of consecutive calls. A failed backend gives no timings.

        `phases` is a key of `step_ms`: the phases that one call runs in sequence.
        """
        if self.is_running:
            with self.recording_failure():
                step_ms = self.step_ms[phases]
                calls = math.ceil(self.min_calls / blocks_per_round(step_ms, self.block_ms))
                service = self.rpc(calls * step_ms / 1000)
                return service.block(phases, step_ms, self.block_ms, calls).samples
        return {}

    def check_finite(self) -> None:
        """Fail the row if outputs or weights stopped being finite during the timing."""
        if self.is_running:
            with self.recording_failure():
                self.rpc().check_finite()

    def train(self, count: int, crc: int) -> TrainReply:
        """Take up to `count` steps on the loader's batches. `crc` is their running checksum."""
        return self.training_rpc().train(count, crc)

    def record_training_memory(self) -> None:
        """Put the peak memory of the training steps into the row."""
        self.row.memory = self.training_rpc().peak_memory()

    def finish_row(self) -> None:
        """Add figures derived from the row's final times. Only replicated sessions have any."""

    def cancel(self) -> None:
        """End the call that another thread is waiting in, without blaming the backend."""
        self._is_cancelled = True
        if worker := self._worker:
            worker.kill()
        if self._check:
            self._check.cancel()

    def release(self) -> None:
        """Hand the worker to the pool if it can serve the next mode, and else close it."""
        config = self.config
        later = config.modes[config.modes.index(self.row.mode) + 1 :]
        serves_next = bool(later) and self.backend.definition.runners.get(later[0]) == self._runner
        # Never reuse a worker on a GPU, whose memory it keeps, or if --repeats asks for fresh ones.
        may_reuse = not config.on_gpu and config.options[TimingOptions].repeats == 1
        if serves_next and may_reuse and self.is_running and self.row.status == Status.OK:
            with self.recording_failure():
                self.context.pool.keep(self.row.label, self._started, self.rpc().unload())
                self._worker = None
        self.close()

    def close(self) -> None:
        """End the worker."""
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Catch a `Failure` in the `with` body, close the worker, and record it in the row."""
        row = self.row
        try:
            yield
        except Failure as error:
            self.close()
            if self._is_cancelled:
                return
            self.has_failed = True
            if isinstance(error, OptimizerFault):
                # Keep the gate's verdict if it has diagnosed this failure to load.
                apply_verdict(row, row.parity if row.parity.part == "load" else load_failure(error))
            # Keep an earlier mismatch as the status: it is the likely cause, and names the node.
            elif row.status == Status.MISMATCH:
                row.reason = f"{row.reason}; afterwards, {error}"
            else:
                row.status, row.reason = error.status, str(error)

    def _start_worker(self) -> None:
        context, config, row = self.context, self.config, self.row
        self.show_progress("starting")
        started = self._started = context.pool.take(row.label) or start_configured(
            context.launcher, config, self.backend, row.mode, self._service
        )
        self._worker = started.worker
        # `passed_over` says why each other Python that has the framework was skipped.
        for reason in started.passed_over:
            context.results.warn(f"{row.label} ran in its cached environment, because {reason}")
        self._details = dict(started.details)
        row.version, row.framework = self._details["version"], self._runner.framework.name
        seconds = self._details.pop("import_seconds")
        if config.is_timed and self._is_first_start:
            row.startup_seconds["import"] = seconds
        offered = self._prepared.load_into(self.rpc(), row.mode, self.layout)
        self.usual_layout = self.usual_layout or offered[0]
        self._layouts = [self.layout] if self.layout else offered
        """The layouts that are still candidates, the preferred one first."""

    def _restart(self) -> None:
        self.close()
        self._start_worker()
        if self.config.is_timed:
            self._build()

    def _build_or_diagnose(self) -> None:
        try:
            self._build()
        # The runtime can load the model only with its graph optimisations off.
        except OptimizerFault:
            if check := self.pending_check():  # the gate names the nodes at fault
                check()
            raise

    @property
    def _layouts_file(self) -> Path:
        return cache_file("layouts", self._program_identity() | {"--transfers": self.row.transfers})

    def _cached_layout_times(self) -> dict[str, float] | None:
        if len(self._layouts) == 1 or self.config.reverify:
            return None
        return cached_layout_times(self._layouts_file, self._layouts)

    def _build(self) -> None:
        """Build the program to be timed, in the faster layout if the backend offers two."""
        row, layouts, warn = self.row, self._layouts, self.context.results.warn
        if times := self._cached_layout_times():
            row.data_format_ms = times
            layouts = [faster_layout(layouts, times, not self.config.on_gpu)]
        self._layouts = layouts
        self.show_progress("converting" if len(layouts) == 1 else "converting, in each layout")
        service = self.rpc(self._prepared.tracing_seconds * len(layouts))
        built = service.build(row.transfers, layouts, available_memory())
        self.layout = built.layout
        self._layouts = [built.layout]
        if built.layout_ms:
            self.has_timed_layouts = True
            row.data_format_ms = built.layout_ms
            write_atomically(self._layouts_file, json.dumps(built.layout_ms))
        if self.config.options[TimingOptions].cold_start and built.layout != layouts[0]:
            # Restart, since building the first layout has done part of the cold start's work.
            self._restart()
            return
        if self._is_first_start:
            row.startup_seconds |= built.seconds
            if built.caveat:
                warn(f"{row.label} ({row.mode}): {built.caveat}")
        row.data_format, row.missing_phases = built.data_format, built.missing_phases
        row.cpu_operators = built.cpu_operators
        self.peak_bytes = built.peak_bytes
        if listed := ", ".join(row.cpu_operators):
            warn(f"{row.label} ({row.mode}) ran {listed} on the CPU: {_NOT_RANKED}")

    def _cached_verdict(self, layout: str) -> tuple[Path, Parity | None]:
        """This program's file in the verdict cache, and its verdict if that may be used."""
        file = cache_file("verdicts", self._program_identity() | {"layout": layout})
        # `identity` is what the verdict depends on beside the graph, or None if that is unknown.
        may_use_cache = not self.config.reverify and self._prepared.identity is not None
        return file, cached_verdict(file) if may_use_cache else None

    def _program_identity(self) -> Identity:
        """All that the program depends on, except its layout."""
        environment = self.context.results.environment
        plugins = (self.backend.definition.converter, self._runner.plugin)
        return {
            **self.config.settings.key(Use.VERDICT_KEY, self.row.mode),
            **of_machine(environment),
            "driver": environment.get("driver"),
            "--mode": self.row.mode,
            "file": self._prepared.file_hash,
            "graph": self.row.graph,
            "inputs": self._prepared.identity,
            "framework": self._details,
            "plug-ins": plugins,
            "engine options": self.row.engine_options,
            "samegraph": whole_code_digest(*plugins),
        }

    def _run_check(self, check: ParityCheck) -> None:
        self.show_progress("checking parity")
        with self.recording_failure():
            if not check.needs_fp32 or self._passes_in_fp32(check):
                check.run(self._started.worker)
            self._record_framework()
        if self.config.on_gpu:
            self.close()

    def _passes_in_fp32(self, check: ParityCheck) -> bool:
        # Close this worker during the fp32 check: a GPU may not fit two, or may admit only one.
        if self.config.on_gpu:
            self.close()
        passes = check.passes_in_fp32(self._layouts[0])
        if self.config.on_gpu:
            self._restart()
        return passes

    def _record_framework(self) -> None:
        """Store the framework's details in the results, and warn if its version has changed."""
        row, results = self.row, self.context.results
        details = self._details | self.rpc().cuda_libraries()
        known = results.environment.setdefault("frameworks", {})
        if (earlier := known.get(row.framework, details).get("version")) != row.version:
            results.warn(f"Earlier cells ran {row.framework} {earlier}.")
        known[row.framework] = details
