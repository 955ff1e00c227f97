"""The drift probe's worker, which times a fixed matrix product in each round.

It has no framework, so a change in its times shows a change (drift) in the machine's speed.
"""

import time
from statistics import median

import numpy as np

from samegraph.ipc.protocol import DriftProbeService

_CALLS = 3


class Service(DriftProbeService):
    """Implements `DriftProbeService`."""

    _operands = None

    def measure(self, side: int) -> float:
        if self._operands is None:
            self._operands = np.random.default_rng(0).random((3, side, side), np.float32)
        first, second, product = self._operands
        durations = []
        for _ in range(1 + _CALLS):
            began = time.perf_counter()
            np.matmul(first, second, out=product)
            durations.append(time.perf_counter() - began)
        return 1000 * median(durations[1:])  # the first call is a warm-up
