"""A backend's worker that can also run its program in a plain loop."""

import time

from samegraph.ipc.replies import BlockReply
from samegraph.stats.rounds import Samples
from samegraph.worker import backend_service

_SETTLING_SECONDS, _LOOP_SECONDS = 0.1, 0.1


class Service(backend_service.Service):
    def once(self) -> None:
        (self._runner.forward if self._graph.training else self._runner.inference)()
        self._runner.synchronize()

    def bare_loop(self, phases: list[str], step_ms: float, block_ms: float) -> BlockReply:
        self._loop(phases, _SETTLING_SECONDS)  # as if the process had never been suspended
        samples = self._loop(phases, _LOOP_SECONDS)
        # Here a block takes forward and backward from within its iterations.
        if "iteration" in phases and self._runner.iteration_parts():
            samples |= self._loop(["forward", "backward"], _LOOP_SECONDS)
        return BlockReply(samples)

    def _loop(self, phases: list[str], seconds: float) -> Samples:
        samples: Samples = {phase: [] for phase in phases}
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for phase in phases:
                began = time.perf_counter()
                getattr(self._runner, phase)()
                self._runner.synchronize()
                samples[phase].append(1000 * (time.perf_counter() - began))
        return samples
