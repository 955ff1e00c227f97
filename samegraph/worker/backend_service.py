"""A backend's worker. It builds a program, runs the parity gate on it, and times it."""

import ctypes
import gc
import json
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from samegraph.backends.contracts import Runner, Source
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.mlperf import LoadGenTrial
from samegraph.config.settings import Target
from samegraph.enums import Mode
from samegraph.errors import (
    Failure,
    Inconclusive,
    NeedsOnnxEngine,
    OptimizerFault,
    Unavailable,
    Unsupported,
    summary,
)
from samegraph.graph.model import Graph
from samegraph.graph.passes.layout import has_images
from samegraph.graph.passes.modes import for_mode, without_dropout
from samegraph.graph.store import load_arrays, load_graph, save_arrays
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.protocol import ArrayIndex, BackendService, Details
from samegraph.ipc.replies import BlockReply, BuildReply, RunReply, WarmUpReply
from samegraph.parity.checks.arithmetic import check_arithmetic
from samegraph.parity.checks.gate import check_graph, check_node_group
from samegraph.parity.checks.in_parts import check_in_parts
from samegraph.parity.checks.passes import pass_names, passes_at_fault
from samegraph.parity.findings import load_failure
from samegraph.parity.observation import outputs_of
from samegraph.parity.reference_data import ReferenceData, is_light, load_case
from samegraph.plugins import load_plugin
from samegraph.results.measures import Profile
from samegraph.results.records import Parity
from samegraph.stats.rounds import SHORT_BLOCK_MS
from samegraph.system.cuda_driver import GPU_IS_BUSY, is_busy
from samegraph.worker.addon_service import AddonService
from samegraph.worker.device_check import check_device
from samegraph.worker.kernel_check import check_kernels
from samegraph.worker.programs import BuiltProgram, candidate_formats, fastest, time_first_calls
from samegraph.worker.timing.cases import CaseTimer
from samegraph.worker.timing.clock import phase_sequences, time_all_phases, time_block
from samegraph.worker.timing.heap import is_adjustable, keep_freed_memory, release_freed_memory
from samegraph.worker.timing.loadgen import run_trial
from samegraph.worker.timing.matmul import matmul_rate
from samegraph.worker.timing.rss import peak_rss_bytes
from samegraph.worker.timing.transfers import RoundTrip

# How long `round_trip_ms` times inference with its copies.
_ROUND_TRIP_MS = 200
_MAPS = Path("/proc/self/maps")


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Run the garbage collector less often inside the `with` block.

    Tracing makes objects by the million, and each full collection walks a whole framework.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def checking(graph: Graph) -> Iterator[None]:
    """Tune the garbage collector and the heap for a parity check of this graph.

    For a small inference graph, freed memory is kept, since page faults take much of a check.
    """
    if is_light(graph):
        keep_freed_memory()
    try:
        with seldom_collecting():
            yield
    finally:
        release_freed_memory()


@contextmanager
def importing_framework() -> Iterator[None]:
    """Report any error inside the `with` block as a framework that is `Unavailable`."""
    try:
        yield
    except Exception as error:
        raise Unavailable(f"the framework does not import ({summary(error)})") from error


def import_backend(converter: str, runner: str, target: Target) -> ProgramBuilder:
    """Import a backend's runner and then its converter.

    The runner may have to prepare the framework's import.
    """
    with importing_framework():
        runner_module = load_plugin(runner)
        return ProgramBuilder(load_plugin(converter), runner_module, target)


def describe_runtime(details: Details) -> Details:
    """Add the Python and NumPy versions and the heap setting to a framework's own details."""
    gc.freeze()  # exempt the framework's objects from later garbage collections
    own = {"python": platform.python_version(), "numpy": np.__version__}
    # Pass the details through JSON, so that a value that results cannot store fails in the worker.
    return dict(json.loads(json.dumps(own | details)), keeps_freed_memory=is_adjustable())


def load_builder(converter: str, runner: str, target: Target) -> tuple[ProgramBuilder, Details]:
    """Import a backend, see that it runs on the device, and describe its framework."""
    builder = import_backend(converter, runner, target)
    try:
        details = builder.runner.configure(builder.target)
        if builder.target.device != "cpu":
            details["ran_first_kernel"] = check_device(builder)
    except Unavailable as error:
        if builder.target.device == "cuda" and is_busy():  # then no other build can use it either
            raise Failure(GPU_IS_BUSY) from error
        raise
    return builder, describe_runtime(details)


class Service(AddonService, BackendService):
    """Implements `BackendService`, whose docstrings describe each call."""

    _timed: Executable | None = None
    """The program that `build` made. `_runner` is its runner, or a `RoundTrip` around that."""
    _case_timer: CaseTimer | None = None
    _asked: ProgramBuilder
    """The builder with the layout that the user asked for. `_builder` has the chosen layout."""

    def start(self, converter: str, runner: str, target: Target) -> Details:
        began = time.perf_counter()
        self._asked, details = load_builder(converter, runner, target)
        self._builder = self._asked
        return details | {"import_seconds": time.perf_counter() - began}

    def load(
        self, graph: str, ref: ModelRef, mode: Mode, preferred: str | None = None
    ) -> list[str]:
        self._graph = for_mode(load_graph(Path(graph)), mode)
        self._ref = ref
        self._source = self._ref.source(self._graph, self._asked.target.seed)
        self._formats = candidate_formats(self._asked, self._graph)
        self._formats.sort(key=lambda name: name != preferred)  # moves `preferred` to the front
        self._builder = self._asked.in_format(self._formats[0])
        self._check_arithmetic()
        return self._formats

    def _check_arithmetic(self) -> None:
        """Raise `Unsupported` if the backend multiplies in another precision than was asked for.

        It is a method so that the subclass in `replica_service` can skip it.
        """
        check_arithmetic(self._builder, self._graph)

    @property
    def _executable(self) -> Executable:
        assert self._timed is not None
        return self._timed

    def _take_checked_program(self) -> Executable | None:
        """A program that the parity gate has built and that may be timed, if there is one.

        Only the subclass in `replica_service` has one, since it checks before it builds.
        """
        return None

    def _build_in(self, layout: str, transfers: bool) -> BuiltProgram:
        builder = self._asked.in_format(layout)
        began = time.perf_counter()
        executable = self._take_checked_program() or builder.build(self._graph, self._source)
        executable.restart()
        executable.feed(self._batch)
        seconds = {"conversion": time.perf_counter() - began}
        runner = RoundTrip(executable, self._batch) if transfers else executable.runner
        seconds |= time_first_calls(
            runner, self._phase_sequences(runner), executable.runner.compiles
        )
        return BuiltProgram(builder, executable, runner, seconds)

    def build(
        self, transfers: bool = False, layouts: list[str] | None = None, free_bytes: int = 0
    ) -> BuildReply:
        self._batch = self._ref.batch(self._graph, self._builder.target.seed)
        layouts = layouts or self._formats[:1]
        with seldom_collecting():
            built, times = fastest(layouts, lambda x: self._build_in(x, transfers), free_bytes)
        self._builder, self._timed, self._runner = built.builder, built.executable, built.runner
        runner = self._validated(self._timed).runner
        check_kernels(runner, self._graph, self._ref.quantised_products)
        return BuildReply(
            seconds=built.seconds,
            peak_bytes=peak_rss_bytes(),
            layout=self._builder.target.data_format,
            data_format=runner.program.data_format,
            layout_ms=times,
            cpu_operators=list(runner.cpu_operators),
            caveat=runner.caveat,
            missing_phases={"iteration": why} if (why := runner.missing_iteration) else {},
        )

    def _phase_sequences(self, runner: Runner) -> list[tuple[str, ...]]:
        """The sequences of phases that this service times."""
        return phase_sequences(runner)

    def _validated(self, executable: Executable) -> Executable:
        """Return the program. Raise `Unsupported` if it ignores --data-format or --clip-norm."""
        asked, made = self._asked.target.data_format, executable.runner.program.data_format
        if asked not in ("auto", made) and has_images(self._graph):
            raise Unsupported(f"this model only runs in {made}")
        must_clip = self._graph.training and self._asked.target.optimizer.clip_norm
        if must_clip and not executable.runner.clips_gradients:
            raise Unsupported("this runner does not clip gradients")
        return executable

    def check(self, reference_data: str) -> Parity:
        cases = ReferenceData(Path(reference_data), self._builder.target.precision)
        # A model with dropout is checked in a second program without it. On a GPU, free the timed
        # program first to make room.
        if self._builder.target.device != "cpu" and self._is_random and self._timed is not None:
            del self._timed, self._runner
            gc.collect()
        graph = self._graph
        check = check_in_parts if graph.unsupported_reason and not graph.training else check_graph
        try:
            with checking(cases.readable_graph() or graph):
                return check(self._builder, graph, cases, self._checked)
        except OptimizerFault as error:
            return load_failure(error)

    def check_case(self, path: str, optimized: bool = True) -> Parity | None:
        builder = self._builder if optimized else self._builder.without_optimizations()
        if builder is None:
            return None
        with seldom_collecting():
            return check_node_group(builder, load_case(Path(path), builder.target.precision))

    def passes_at_fault(self, path: str) -> list[str]:
        return passes_at_fault(self._builder, load_case(Path(path), self._builder.target.precision))

    def pass_names(self) -> list[str]:
        return pass_names(self._builder)

    def time_case(self, path: str, passes_off: tuple[str, ...]) -> list[float]:
        self._case_timer = self._case_timer or CaseTimer(self._builder)
        return self._case_timer.block(Path(path), passes_off)

    def reads_the_file(self) -> bool:
        if self._graph.training or not (file := self._source.file):
            return False
        # A converter that runs the file as it is gives the file's path as its program.
        try:
            native = self._builder.convert(self._graph, Source(file=file)).native
        except NeedsOnnxEngine:
            return False
        return isinstance(native, str) and native == file

    @property
    def _is_random(self) -> bool:
        return bool(self._graph.nodes_of("Dropout")) or self._ref.is_random

    def _source_for_gate(self) -> Source:
        """The model's own module or file, with the module set up to run without dropout."""
        return self._ref.source(self._graph, self._asked.target.seed, for_gate=True)

    def _checked(self) -> Executable:
        """The program for the parity gate to check.

        This is the timed program, or a new one without dropout if the model draws random numbers.
        """
        if self._timed is not None and not self._is_random:
            return self._timed
        graph = without_dropout(self._graph)
        return self._validated(self._builder.build(graph, self._source_for_gate()))

    def warm_up(self, calls: int = 1) -> WarmUpReply:
        gc.collect()
        keep_freed_memory()
        self._executable.prepare(self._batch)
        step_ms = {}
        for phases in self._phase_sequences(self._runner):
            samples = time_block(self._runner, phases, self._runner.warm_up_ms, min_calls=calls)
            step_ms[phases] = sum(map(median, samples.values()))
        return WarmUpReply(step_ms)

    def block(
        self, phases: tuple[str, ...], step_ms: float, block_ms: float, calls: int = 1
    ) -> BlockReply:
        # Make an untimed call first to warm the caches, unless the call is too long to gain much.
        is_on_cpu = self._builder.target.device == "cpu"
        drop_first = step_ms < (SHORT_BLOCK_MS if is_on_cpu else block_ms)
        return BlockReply(time_all_phases(self._runner, phases, block_ms, drop_first, calls))

    def run_for(self, phases: tuple[str, ...], seconds: float, step_ms: float) -> RunReply:
        began = time.perf_counter()
        samples = time_block(self._runner, phases, 1000 * seconds)
        batches = len(samples[phases[0]]) * self._runner.batches_per_call
        return RunReply(batches, time.perf_counter() - began)

    def matmul_rate(self, side: int) -> float:
        return matmul_rate(self._builder, side)

    def round_trip_ms(self) -> float:
        trip = RoundTrip(self._executable, self._batch)
        samples = time_block(trip, ["inference"], _ROUND_TRIP_MS, drop_first=True, min_calls=3)
        return median(samples["inference"])

    def loadgen_trial(self, folder: str, batch_size: int, trial: LoadGenTrial) -> dict[str, Any]:
        step = RoundTrip(self._executable, self._batch).inference
        return run_trial(step, batch_size, Path(folder), trial)

    def profile(self) -> Profile:
        from samegraph.worker.timing.profiling import take_profile

        del self._timed, self._runner
        gc.collect()
        return take_profile(self._builder, self._graph, self._source, self._batch)

    def check_finite(self) -> None:
        arrays = self._executable.outputs()
        if self._graph.training:
            arrays = arrays | self._executable.state()
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise Inconclusive(f"{name} stopped being finite during timing, which alters speed")

    def store_outputs(self, inputs: ArrayIndex, folder: str) -> ArrayIndex:
        batch = load_arrays(inputs, Path(folder))
        return save_arrays(outputs_of(self._executable, batch), Path(folder))

    def unload(self) -> int:
        asked = self._asked
        vars(self).clear()  # drops every reference to the model and its programs
        self._asked = self._builder = asked
        gc.collect()
        release_freed_memory()
        return peak_rss_bytes()

    def cuda_libraries(self) -> dict[str, int | None]:
        maps = _MAPS.read_text() if self._builder.target.device == "cuda" else ""
        runtime = re.search(r"/.*/libcudart\.so.*", maps)
        cudnn = re.search(r"/.*/libcudnn\.so.*", maps)
        version = ctypes.c_int()
        if runtime:
            ctypes.CDLL(runtime[0]).cudaRuntimeGetVersion(ctypes.pointer(version))
        cudnn_version = ctypes.CDLL(cudnn[0]).cudnnGetVersion() if cudnn else None
        return {"cuda": version.value or None, "cudnn": cudnn_version}
