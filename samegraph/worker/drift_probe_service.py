"""The drift probe's worker, which times a fixed matrix product in each round.

It has no framework, so a change in its times shows a change (drift) in the machine's speed.
"""

import time

import numpy as np

from samegraph.ipc.drift_probe_protocol import DriftProbeService


class Service(DriftProbeService):
    """Implements `DriftProbeService`."""

    _operands = None

    def measure(self, side: int) -> float:
        if self._operands is None:
            self._operands = np.random.default_rng(0).random((3, side, side), np.float32)
        first, second, product = self._operands
        rows = side // 8
        np.matmul(first[:rows], second, out=product[:rows])  # a warm-up, which wakes the threads
        began = time.perf_counter()
        np.matmul(first, second, out=product)
        return 1000 * (time.perf_counter() - began)
