"""A backend's worker that holds some of a program's replicas.

It must take as many steps as the others do, so the parent gives counts, and never a deadline.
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
from samegraph.ipc.replies import BlockReply, ReplicaCheckReply, WarmUpReply
from samegraph.parity.checks.replicas import check_replicas
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.stats.rounds import BLOCK_MS
from samegraph.worker import training_service
from samegraph.worker.backend_service import (
    checking,
    describe_runtime,
    import_backend,
    importing_framework,
)
from samegraph.worker.timing.clock import passes_of, time_block
from samegraph.worker.timing.heap import keep_freed_memory


class Service(training_service.Service, ReplicaService):
    """Implements `ReplicaService`."""

    _seconds_per_call = math.inf
    _without_dropout: ReplicatedExecutable | None = None

    def start_replicas(
        self, converter: str, runner: str, target: Target, strategy: str, rank: ProcessRank
    ) -> Details:
        began = time.perf_counter()
        self._place = rank
        alone = import_backend(converter, runner, target)
        with importing_framework():
            plugin = load_plugin(strategy)
        replicator = plugin.DistributedStrategy(alone.runner, target, rank)
        self._asked = self._builder = ReplicatedBuilder(**vars(alone), replicator=replicator)
        details = describe_runtime(replicator.configure())
        self._note_idle_memory()
        return details | {"import_seconds": time.perf_counter() - began}

    @property
    def _replicating(self) -> ReplicatedBuilder:
        assert isinstance(self._builder, ReplicatedBuilder)
        return self._builder

    @property
    def _replicas(self) -> DataParallelRunner:
        assert isinstance(self._program, ReplicatedExecutable)
        return self._program.runner

    def join(self) -> None:
        self._replicating.replicator.join()

    def _check_arithmetic(self) -> None:
        """One replica alone has been through it."""

    def _passes(self, runner: Runner) -> list[tuple[str, ...]]:
        if runner.missing_iteration:
            raise Unsupported(runner.missing_iteration)
        return passes_of(runner)[-1:]

    def check_replicas(self, reference_data: str) -> ReplicaCheckReply:
        builder = self._replicating
        with checking(self._graph):
            if self._without_dropout is None:
                self._without_dropout = builder.build(
                    without_dropout(self._graph), self._source_for_gate()
                )
                self._passes(self._as_asked(self._without_dropout).runner)
            cases = ReferenceData(Path(reference_data), builder.target.precision)
            parity, checksums = check_replicas(builder, self._without_dropout, cases)
        return ReplicaCheckReply(parity, checksums)

    def _program_from_before(self) -> Executable | None:
        checked, self._without_dropout = self._without_dropout, None
        return None if self._is_random else checked

    def engine(self) -> tuple[str, float | None]:
        return self._replicas.engine, self._replicas.bucket_mb

    def warm_up(self, calls: int = 1) -> WarmUpReply:
        gc.collect()
        keep_freed_memory()
        self._program.prepare(self._batch)
        (phases,) = self._passes(self._runner)
        return WarmUpReply({phases: median(self.block(phases, BLOCK_MS, calls).samples[phases[0]])})

    def block(self, phases: tuple[str, ...], step_ms: float, calls: int = 1) -> BlockReply:
        calls = max(calls, math.ceil(BLOCK_MS / step_ms))
        # An untimed first call also brings the processes into step.
        drop_first = step_ms < BLOCK_MS or self._place.processes > 1
        return BlockReply(time_block(self._runner, phases, 0, drop_first, least_calls=calls))

    def run_for(self, phases: tuple[str, ...], seconds: float, step_ms: float) -> tuple[int, float]:
        began = time.perf_counter()
        calls = math.ceil(1000 * seconds / step_ms)
        time_block(self._runner, phases, 0, least_calls=calls)
        return calls, time.perf_counter() - began

    def allocator_peaks(self) -> list[int | None]:
        return self._replicas.allocator_peaks()

    def listen(self, pipes: list[str]) -> None:
        super().listen([pipes[rank] for rank in self._place.ranks])

    def _with_checksums(self, crc: int, checksums: Sequence[int]) -> int:
        """A sum, so that it comes out the same however the replicas are spread over processes."""
        pairs = zip(self._place.ranks, checksums, strict=True)
        return crc + sum(zlib.crc32(f"{self._step} {rank} {x}".encode()) for rank, x in pairs)

    def save_state(self, folder: str, with_moments: bool) -> list[dict[str, str]]:
        return [] if self._place.process else super().save_state(folder, with_moments)
