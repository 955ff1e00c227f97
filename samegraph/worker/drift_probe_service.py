"""A fixed matrix product in NumPy, whose time tells of the machine and of no framework."""

import math
import os
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

from samegraph.errors import Failure
from samegraph.ipc.launcher import thread_variables
from samegraph.ipc.process import Worker

_CALLS = 3
_TIMEOUT = 60


def _side(threads: int) -> int:
    """Each thread has as much to do, however many there are."""
    return 64 * round(12 * math.cbrt(threads))


class Service:
    def start(self, side: int) -> None:
        self._operands = np.random.default_rng(0).random((3, side, side), np.float32)

    def measure(self) -> float:
        first, second, product = self._operands
        durations = []
        for _ in range(1 + _CALLS):
            began = time.perf_counter()
            np.matmul(first, second, out=product)
            durations.append(time.perf_counter() - began)
        return 1000 * median(durations[1:])


class DriftProbe:
    """The parent's handle. It has a worker so that BLAS's threads can be suspended."""

    def __init__(self, threads: int, log: Path) -> None:
        self.flops = 2 * _side(threads) ** 3
        self._worker: Worker | None = None
        try:
            variables = os.environ | thread_variables(threads)
            self._worker = Worker(
                sys.executable, "worker.drift_probe_service", variables, log, _TIMEOUT
            )
            self._worker.call("start", side=_side(threads))
        except Failure:
            self.close()

    def measure(self) -> list[float]:
        """One time in milliseconds, or none: the run is worth more than its yardstick."""
        try:
            return [self._worker.call("measure")] if self._worker else []
        except Failure:
            self.close()
            return []

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
