"""A worker for a framework's real CUDA build, on libraries that run no kernel."""

from collections import Counter
from unittest import mock

from samegraph.cuda_driver import free_share
from samegraph.measuring.clock import passes_of, time_block
from samegraph.workers import backend_service


class Service(backend_service.Service):
    """No values come out right, so the checks that look at them are left out."""

    def start(self, **arguments):
        with mock.patch.object(backend_service, "check_device"):
            return super().start(**arguments)

    def _check_arithmetic(self):
        pass

    def used_shares(self, steps):
        """The share of the GPU's memory that is in use after each step."""
        shares, earlier = [], []
        for _ in range(steps):
            # ONNX Runtime's arena must serve a step whose state lies at another address.
            earlier.append(getattr(self._runner, "_paused", None))
            time_block(self._runner, passes_of(self._runner)[-1], least_ms=0)
            shares.append(1 - free_share())
        return shares

    def provider_options(self):
        return self._runner._session.get_provider_options()["CUDAExecutionProvider"]
