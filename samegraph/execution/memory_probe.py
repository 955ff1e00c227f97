"""Measures peak memory and the largest batch. Each reading uses a fresh, untimed worker."""

from contextlib import closing, suppress
from dataclasses import dataclass

import psutil

from samegraph.errors import Failure, ModelFailure, OutOfMemory, UsageError
from samegraph.execution.context import start_configured
from samegraph.execution.session import BackendSession
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import MEMORY_SERVICE, MemoryService
from samegraph.models.prepared_model import PreparedModel
from samegraph.monitoring.nvml import NvmlGpu, open_gpu
from samegraph.monitoring.power import sampling
from samegraph.results.measures import BatchSearch, Memory
from samegraph.stats.searches import next_batch

_POLL_SECONDS = 0.01


class _MemoryWatchdog:
    """Kills a worker that exceeds the limit. An rlimit would also count unused address space."""

    def __init__(
        self, worker: Worker[MemoryService], limit: int | None, gpu: NvmlGpu | None
    ) -> None:
        self._worker, self._limit, self._gpu = worker, limit, gpu
        self._processes = [psutil.Process(pid) for pid in worker.pids]
        self.has_killed = False
        self.gpu_bytes: int | None = None

    def poll(self) -> None:
        with suppress(psutil.Error):
            if self._limit and sum(x.memory_info().rss for x in self._processes) > self._limit:
                self.has_killed = True
                self._worker.kill()
        if self._gpu and (held := self._gpu.processes().get(self._worker.pids[0])):
            self.gpu_bytes = max(held, self.gpu_bytes or 0)


@dataclass
class MemoryProbe:
    """Measures one backend's peak memory, at the run's batch size or at others."""

    session: BackendSession
    limit: int | None
    """The most bytes of host memory that a worker may hold."""
    _has_met_limit = False
    """Whether any worker has exceeded `limit`. The search then reports that limit."""

    def measure(self, prepared: PreparedModel, data_format: str | None = None) -> Memory:
        """Measure peak memory in a fresh worker. Exceeding the limit raises `OutOfMemory` too.

        `data_format` is the layout to use. None leaves it to the backend.
        """
        session, limit = self.session, self.limit
        config, launcher, mode = session.config, session.context.launcher, session.row.mode
        session.show_progress(f"measuring memory at batch {prepared.batch_size}")
        worker = start_configured(launcher, config, session.backend, mode, MEMORY_SERVICE).worker
        over_limit = f"the worker passed the memory limit of {(limit or 0) / 1e9:.3g} GB"
        with closing(worker), open_gpu(config.device) as gpu:
            watchdog = _MemoryWatchdog(worker, limit, gpu)
            try:
                with sampling(watchdog.poll, _POLL_SECONDS):
                    prepared.for_mode(mode).load_into(worker.rpc(), mode, data_format)
                    memory: Memory = worker.rpc().measure_memory()
            except Failure:
                if watchdog.has_killed:
                    self._has_met_limit = True
                    raise OutOfMemory(over_limit) from None
                raise
        # `card_bytes` is the process's peak GPU memory, as NVML reports it.
        memory.card_bytes = watchdog.gpu_bytes
        # Also catch a peak that fell between two of the watchdog's polls.
        if limit and _host_total(memory) > limit:
            self._has_met_limit = True
            raise OutOfMemory(over_limit)
        return memory

    def search(self, first: Memory | None) -> BatchSearch:
        """Find the largest batch size that fits.

        `first` is the memory at the run's own batch size, or None if that size did not fit.
        """
        size = self.session.context.prepared.batch_size
        gpu_size = self.session.config.device.memory_bytes
        fits = {size: first} if first else {}
        # The smallest batch size that is known not to fit.
        too_large = None if first else size
        reason = None
        limit = gpu_size or self.limit
        bytes_of = _gpu_total if gpu_size else _host_total
        while batch := next_batch({n: bytes_of(x) for n, x in fits.items()}, too_large, limit):
            try:
                with self.session.context.resized(batch) as prepared:
                    fits[batch] = self.measure(prepared)
            except OutOfMemory:
                too_large = batch
            except (Failure, ModelFailure, UsageError) as error:
                reason = f"at batch {batch}, {error}"
                break
        probes = {str(batch): fits[batch] for batch in sorted(fits)}
        largest = max(fits, default=None)
        limit = self.limit if self._has_met_limit else limit
        return BatchSearch(
            largest=largest, too_large=too_large, limit_bytes=limit, reason=reason, probes=probes
        )


def _gpu_total(memory: Memory) -> int | None:
    """The process's GPU memory according to NVML, or else the framework's own count."""
    return memory.card_bytes or memory.allocator_bytes


def _host_total(memory: Memory) -> int:
    """The worker's peak RAM. Its two peaks are stored as bytes above the idle worker's."""
    return (memory.idle_bytes or 0) + max(memory.host_bytes or 0, memory.host_loading_bytes or 0)
