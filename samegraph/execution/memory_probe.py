"""Peak memory and the largest batch. Each reading has a worker of its own, which is never timed."""

from contextlib import closing, suppress

import psutil

from samegraph.enums import Mode
from samegraph.errors import Failure, ModelFailure, OutOfMemory, UsageError
from samegraph.execution.context import RunContext, start_backend
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import MEMORY_SERVICE, MemoryService
from samegraph.models.prepared_model import PreparedModel
from samegraph.monitoring.nvml import NvmlGpu, open_gpu
from samegraph.monitoring.power import sampling
from samegraph.results.measures import BatchSearch, Memory
from samegraph.run_config import BackendSpec
from samegraph.stats.searches import next_batch

_WATCH_SECONDS = 0.01


class _MemoryWatchdog:
    """Ends a worker that passes the limit. An rlimit would count address space that none uses."""

    def __init__(
        self, worker: Worker[MemoryService], limit: int | None, gpu: NvmlGpu | None
    ) -> None:
        self._worker, self._limit, self._gpu = worker, limit, gpu
        self._processes = [psutil.Process(pid) for pid in worker.pids]
        self.has_killed = False
        self.card_bytes: int | None = None

    def look(self) -> None:
        with suppress(psutil.Error):
            if self._limit and sum(x.memory_info().rss for x in self._processes) > self._limit:
                self.has_killed = True
                self._worker.kill()
        if self._gpu and (held := self._gpu.processes().get(self._worker.pids[0])):
            self.card_bytes = max(held, self.card_bytes or 0)


class MemoryProbe:
    """Measures one backend's peak memory, at the run's batch size or at others."""

    def __init__(
        self, context: RunContext, backend: BackendSpec, mode: Mode, limit: int | None
    ) -> None:
        self._context, self._backend, self._mode = context, backend, mode
        self._limit = limit
        self._has_met_limit = False

    def measure(self, prepared: PreparedModel, data_format: str | None = None) -> Memory:
        """Raises `OutOfMemory` also for a worker that passes the limit."""
        config, limit, mode = self._context.config, self._limit, self._mode
        doing = f"{self._backend.label} ({mode}): measuring memory at batch {prepared.batch_size}"
        self._context.progress.step(doing)
        settings = mode, config.device, config.target, config.timeout, MEMORY_SERVICE
        worker: Worker[MemoryService] = start_backend(
            self._context.launcher, self._backend, *settings
        ).worker
        over = OutOfMemory(f"the worker passed the memory limit of {(limit or 0) / 1e9:.3g} GB")
        with closing(worker), open_gpu(config.device) as gpu:
            watch = _MemoryWatchdog(worker, limit, gpu)
            try:
                with sampling(watch.look, _WATCH_SECONDS):
                    prepared.for_mode(mode).load_into(worker.rpc(), mode, data_format)
                    memory = worker.rpc().measure_memory()
            except Failure:
                if watch.has_killed:
                    self._has_met_limit = True
                    raise over from None
                raise
        memory.card_bytes = watch.card_bytes
        if limit and _host_total(memory) > limit:  # between two looks
            self._has_met_limit = True
            raise over
        return memory

    def search(self, first: Memory | None) -> BatchSearch:
        """`first` is what the cell's own batch took, if that fits."""
        size, device = self._context.prepared.batch_size, self._context.config.device
        fits, too_large = ({size: first}, None) if first else ({}, size)
        reason = None
        limit = device.memory_bytes or self._limit
        while True:
            used = {
                batch: (x.card_bytes or x.allocator_bytes)
                if device.memory_bytes
                else _host_total(x)
                for batch, x in fits.items()
            }
            if (batch := next_batch(used, too_large, limit)) is None:
                break
            try:
                with self._context.resized(batch) as prepared:
                    fits[batch] = self.measure(prepared)
            except OutOfMemory:
                too_large = batch
            except (Failure, ModelFailure, UsageError) as error:
                reason = f"at batch {batch}, {error}"
                break
        probes = {str(batch): fits[batch] for batch in sorted(fits)}
        largest, limit = max(fits, default=None), self._limit if self._has_met_limit else limit
        return BatchSearch(
            largest=largest, too_large=too_large, limit_bytes=limit, reason=reason, probes=probes
        )


def _host_total(memory: Memory) -> int:
    return (memory.idle_bytes or 0) + max(memory.host_bytes or 0, memory.host_loading_bytes or 0)
