"""Times a fixed matrix product after each round, to show how the machine's own speed drifts."""

import math
import os
import sys
from pathlib import Path

from samegraph.errors import Failure
from samegraph.ipc.drift_probe_protocol import DriftProbeService
from samegraph.ipc.launcher import thread_variables
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import ServiceModule

_SERVICE = ServiceModule[DriftProbeService]("worker.drift_probe_service")
_TIMEOUT = 60


class DriftProbe:
    """Times a matrix product in a worker of its own.

    The worker is paused between measurements, so that its idle BLAS threads slow no backend.
    """

    def __init__(self, threads: int, log: Path) -> None:
        self._side = 64 * round(12 * math.cbrt(threads))  # the same work per thread
        self.flops = 2 * self._side**3
        variables = os.environ | thread_variables(threads)
        self._worker = Worker(sys.executable, _SERVICE, variables, log, _TIMEOUT)
        self._has_failed = False
        # Discard one measurement, so that the worker's start does not disturb the first round.
        self.measure()

    def measure(self) -> list[float]:
        """Time one product, and return [milliseconds]. A failed probe returns [], not an error."""
        try:
            return [] if self._has_failed else [self._worker.rpc().measure(self._side)]
        except Failure:
            self._has_failed = True
            self.close()
            return []

    def close(self) -> None:
        """End the worker."""
        self._worker.close()
