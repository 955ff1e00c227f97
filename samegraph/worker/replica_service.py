"""A backend's worker that holds some of a program's replicas.

It must take as many steps as the others do, so the parent gives counts, and never a deadline.
"""

import gc
import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import Executable
from samegraph.backends.replicas import DataParallelRunner, ReplicatedBuilder, ReplicatedExecutable
from samegraph.config.replication import ProcessRank, Replication
from samegraph.errors import Unsupported
from samegraph.graph.passes.modes import without_dropout
from samegraph.parity.checks.replicas import check_replicas
from samegraph.parity.reference_data import ReferenceData
from samegraph.worker import training_service
from samegraph.worker.backend_service import checking, describe_runtime, import_backend
from samegraph.worker.timing.clock import BLOCK_MS, Samples, passes_of, time_block
from samegraph.worker.timing.heap import keep_freed_memory


class Service(training_service.Service):
    """After `start` comes `join`, and `check` comes before `build`."""

    _seconds_per_call = math.inf
    _without_dropout: ReplicatedExecutable | None = None

    def start(
        self, converter: str, runner: str, target: dict[str, Any], **replicas: Any
    ) -> dict[str, Any]:
        began, plain = time.perf_counter(), replicas["place"]
        self._place = ProcessRank(**plain | {"replication": Replication(**plain["replication"])})
        alone, engine = import_backend(converter, runner, target, replicas["replicator"])
        replicator = engine.DistributedStrategy(alone.runner, alone.target, self._place)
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

    def _passes(self, runner: Runner) -> list[list[str]]:
        if runner.missing_iteration:
            raise Unsupported(runner.missing_iteration)
        return passes_of(runner)[-1:]

    def check(self, reference_data: str) -> dict[str, Any]:
        builder = self._replicating
        with checking(self._graph):
            if self._without_dropout is None:
                self._without_dropout = builder.build(
                    without_dropout(self._graph), self._source_for_gate()
                )
                self._passes(self._as_asked(self._without_dropout).runner)
            cases = ReferenceData(Path(reference_data), builder.target.precision)
            parity, checksums = check_replicas(builder, self._without_dropout, cases)
        return {"parity": asdict(parity), "checksums": checksums}

    def _program_from_before(self) -> Executable | None:
        checked, self._without_dropout = self._without_dropout, None
        return None if self._is_random else checked

    def engine(self) -> tuple[str, float | None]:
        return self._replicas.engine, self._replicas.bucket_mb

    def warm_up(self, calls: int = 1) -> list[tuple[list[str], float]]:
        gc.collect()
        keep_freed_memory()
        self._program.prepare(self._batch)
        (phases,) = self._passes(self._runner)
        return [(phases, median(self.block(phases, BLOCK_MS, calls)[phases[0]]))]

    def block(self, phases: list[str], step_ms: float, calls: int = 1) -> Samples:
        """An untimed call brings the processes into step."""
        calls, drop_first = max(calls, math.ceil(BLOCK_MS / step_ms)), step_ms < BLOCK_MS
        drop_first |= self._place.processes > 1
        return time_block(self._runner, phases, 0, drop_first, least_calls=calls)

    def sustain_calls(self, phase: str, calls: int) -> None:
        time_block(self._runner, [phase], 0, least_calls=calls)

    def allocator_peaks(self) -> list[int | None]:
        return self._replicas.allocator_peaks()

    def listen(self, pipes: list[str]) -> None:
        super().listen([pipes[rank] for rank in self._place.ranks])

    def _with_checksums(self, crc: int, checksums: Sequence[int]) -> int:
        """A sum, so that it comes out the same however the replicas are spread over processes."""
        pairs = zip(self._place.ranks, checksums, strict=True)
        return crc + sum(zlib.crc32(f"{self._step} {rank} {x}".encode()) for rank, x in pairs)

    def dump(self, folder: str, with_moments: bool) -> list[dict[str, str]]:
        return [] if self._place.process else super().dump(folder, with_moments)
