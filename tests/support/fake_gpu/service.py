"""A worker for a framework's real CUDA build, on libraries that run no kernel."""

import ctypes
from pathlib import Path
from unittest import mock

from samegraph.parity.checks.updates import check_optimizer
from samegraph.parity.observation import observe
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.system.cuda_driver import free_share
from samegraph.worker import backend_service
from samegraph.worker.timing.clock import phase_sequences, time_block
from samegraph.worker.timing.profiling import take_profile


class Service(backend_service.Service):
    """No values come out right, so the checks that look at them are left out."""

    def start(self, **arguments):
        with mock.patch.object(backend_service, "check_device", return_value=False):
            return super().start(**arguments)

    def _check_arithmetic(self):
        pass

    def used_shares(self, steps):
        """The share of the GPU's memory that is in use after each step."""
        shares = []
        for _ in range(steps):
            # ONNX Runtime's arena must also serve a step whose stream lies at another address.
            self._runner._paused = None
            for size in [*range(16, 1024, 16)] * 10:
                ctypes.CDLL(None).malloc(size)
            time_block(self._runner, phase_sequences(self._runner)[-1], min_ms=0)
            shares.append(1 - free_share())
        return shares

    def provider_options(self):
        return self._runner._session.get_provider_options()["CUDAExecutionProvider"]

    def build_on_a_stream_for_each_step(self):
        """As ONNX Runtime does by itself."""
        sessions = load_plugin("runners.onnxruntime.sessions")
        name, settings = sessions.provider_for(self._builder.target)
        del settings["use_ep_level_unified_stream"]
        with mock.patch.object(sessions, "provider_for", return_value=(name, settings)):
            return self.build()

    def run_the_gates_programs(self, reference_data):
        """Each program that the gate builds, and the operators that those leave to the CPU."""
        cases, on_cpu = ReferenceData(Path(reference_data), self._builder.target.precision), set()
        for case in (*cases.cases("nodes"), *cases.cases("program")):
            executable = self._builder.build(case.graph)
            observe(executable, case.inputs)
            on_cpu.update(executable.runner.cpu_operators)
        if self._graph.training:
            check_optimizer(self._builder)
        return sorted(on_cpu)

    def operator_times(self):
        batch = self._ref.batch(self._graph, 0)
        return take_profile(self._builder, self._graph, self._source, batch)
