"""A backend's worker that runs one program only to see how much memory that takes."""

from dataclasses import replace

from samegraph.config.settings import Target
from samegraph.ipc.protocol import Details, MemoryService
from samegraph.results.measures import Memory
from samegraph.worker import backend_service
from samegraph.worker.timing.clock import time_block
from samegraph.worker.timing.rss import peak_rss_bytes, reset_peak

# The number of steps over which the peak is taken.
_STEPS = 2


class Service(backend_service.Service, MemoryService):
    """Implements `MemoryService`."""

    def start(self, converter: str, runner: str, target: Target) -> Details:
        details = super().start(converter, runner, target)
        self._record_idle_memory()
        return details

    def _record_idle_memory(self) -> None:
        """Record the RSS with the framework imported but no model, to subtract from later peaks."""
        reset_peak()
        self._idle = peak_rss_bytes()

    def measure_memory(self) -> Memory:
        self.build()
        loading = peak_rss_bytes()
        runner = self._runner
        # Free samegraph's copies of the weights, which a framework's user would not hold.
        self._graph.weights.clear()
        runner.graph.weights.clear()
        runner.program = replace(runner.program, native=None)
        was_reset = reset_peak()
        runner.reset_allocator_peak()
        for _ in range(_STEPS):
            time_block(runner, self._phase_sequences(runner)[-1], min_ms=0)
        return Memory(
            host_bytes=max(0, peak_rss_bytes() - self._idle) if was_reset else None,
            host_loading_bytes=max(0, loading - self._idle),
            idle_bytes=self._idle,
            allocator_bytes=runner.allocator_peak(),
        )
