"""A backend's worker that holds some of a program's replicas.

All workers of a group must take the same number of steps, so they count calls and use no deadline.
"""

import gc
import math
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import Executable
from samegraph.backends.replicas import DataParallelRunner, ReplicatedBuilder, ReplicatedExecutable
from samegraph.config.replication import ProcessRank
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.passes.modes import without_dropout
from samegraph.ipc.protocol import Details, ReplicaService
from samegraph.ipc.replies import BlockReply, ReplicaCheckReply, RunReply, WarmUpReply
from samegraph.parity.checks.replicas import check_replicas
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.stats.rounds import ROUND_MS
from samegraph.worker import backend_service, training_service
from samegraph.worker.timing.clock import phase_sequences, time_block
from samegraph.worker.timing.heap import keep_freed_memory


class Service(training_service.Service, ReplicaService):
    """Implements `ReplicaService`."""

    _seconds_per_call = math.inf
    _without_dropout: ReplicatedExecutable | None = None
    """The program that the parity gate checks. It is timed too, unless the model is random."""

    def start_replicas(
        self, converter: str, runner: str, target: Target, strategy: str, rank: ProcessRank
    ) -> Details:
        began = time.perf_counter()
        self._rank = rank
        single = backend_service.import_backend(converter, runner, target)
        with backend_service.importing_framework():
            plugin = load_plugin(strategy)
        replicator = plugin.DistributedStrategy(single.runner, target, rank)
        self._asked = self._builder = ReplicatedBuilder(**vars(single), replicator=replicator)
        details = backend_service.describe_runtime(replicator.configure())
        self._record_idle_memory()
        return details | {"import_seconds": time.perf_counter() - began}

    @property
    def _replicated_builder(self) -> ReplicatedBuilder:
        assert isinstance(self._builder, ReplicatedBuilder)
        return self._builder

    @property
    def _replicas(self) -> DataParallelRunner:
        assert isinstance(self._executable, ReplicatedExecutable)
        return self._executable.runner

    def join(self) -> None:
        self._replicated_builder.replicator.join()

    def _check_arithmetic(self) -> None:
        """Skip the arithmetic check, which the backend has already passed with a single replica."""

    def _phase_sequences(self, runner: Runner) -> list[tuple[str, ...]]:
        if runner.missing_iteration:
            raise Unsupported(runner.missing_iteration)
        # Replicas time only the whole step, not forward and backward apart.
        return phase_sequences(runner)[-1:]

    def check_replicas(self, reference_data: str) -> ReplicaCheckReply:
        builder = self._replicated_builder
        with backend_service.checking(self._graph):
            if self._without_dropout is None:
                graph = without_dropout(self._graph)
                self._without_dropout = builder.build(graph, self._source_for_gate())
                # Both calls raise `Unsupported` for a program that cannot run as asked.
                self._phase_sequences(self._validated(self._without_dropout).runner)
            cases = ReferenceData(Path(reference_data), builder.target.precision)
            parity, checksums = check_replicas(builder, self._without_dropout, cases)
        return ReplicaCheckReply(parity, checksums)

    def _take_checked_program(self) -> Executable | None:
        checked, self._without_dropout = self._without_dropout, None
        return None if self._is_random else checked

    def engine(self) -> tuple[str, float | None]:
        return self._replicas.engine, self._replicas.bucket_mb

    def warm_up(self, calls: int = 1) -> WarmUpReply:
        gc.collect()
        keep_freed_memory()
        self._executable.prepare(self._batch)
        (phases,) = self._phase_sequences(self._runner)
        samples = self.block(phases, ROUND_MS, ROUND_MS, calls).samples
        return WarmUpReply({phases: median(samples[phases[0]])})

    def block(
        self, phases: tuple[str, ...], step_ms: float, block_ms: float, calls: int = 1
    ) -> BlockReply:
        calls = max(calls, math.ceil(block_ms / step_ms))
        # With several processes, always make an untimed first call, which synchronises them.
        drop_first = step_ms < block_ms or self._rank.processes > 1
        return BlockReply(time_block(self._runner, phases, 0, drop_first, min_calls=calls))

    def run_for(self, phases: tuple[str, ...], seconds: float, step_ms: float) -> RunReply:
        began = time.perf_counter()
        calls = math.ceil(1000 * seconds / step_ms)
        time_block(self._runner, phases, 0, min_calls=calls)
        return RunReply(calls, time.perf_counter() - began)

    def allocator_peaks(self) -> list[int | None]:
        return self._replicas.allocator_peaks()

    def listen(self, pipes: list[str]) -> None:
        super().listen([pipes[rank] for rank in self._rank.ranks])

    def _with_checksums(self, crc: int, checksums: Sequence[int]) -> int:
        """Add the checksums up, so that the placement of the replicas does not change the sum."""
        pairs = zip(self._rank.ranks, checksums, strict=True)
        return crc + sum(zlib.crc32(f"{self._step} {rank} {x}".encode()) for rank, x in pairs)

    def save_state(self, folder: str, with_moments: bool) -> list[dict[str, str]]:
        # Only the first process saves its state.
        return [] if self._rank.process else super().save_state(folder, with_moments)
