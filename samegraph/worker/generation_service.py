"""A backend's worker for `generate`. It builds a generator, checks it, and times it."""

import time
from pathlib import Path

import numpy as np

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import Executable
from samegraph.errors import Inconclusive, Unsupported
from samegraph.generation.contracts import Generator
from samegraph.generation.decoder import Decoder
from samegraph.generation.loop import GenerationLoop
from samegraph.graph.store import load_arrays
from samegraph.ipc.protocol import GenerationService
from samegraph.ipc.replies import BlockReply
from samegraph.parity.checks.decoding import check_generation
from samegraph.parity.reference_data import ReferenceData
from samegraph.plugins import load_plugin
from samegraph.results.records import Parity
from samegraph.worker import memory_service
from samegraph.worker.backend_service import seldom_collecting
from samegraph.worker.programs import BuiltProgram, time_first_calls
from samegraph.worker.timing.heap import release_freed_memory
from samegraph.worker.timing.matmul import read_bandwidth

_PHASES = ("prefill", "decode")


class Service(memory_service.Service, GenerationService):
    """Implements `GenerationService`."""

    _generator: Generator

    @property
    def _decoder(self) -> Decoder:
        assert self._ref.decoder is not None
        return self._ref.decoder

    def _phase_sequences(self, runner: Runner) -> list[tuple[str, ...]]:
        return [_PHASES]

    def _new_loop(self, decoder: Decoder) -> Executable:
        builder = self._builder
        plugin = load_plugin(builder.runner.GENERATOR)  # type: ignore[attr-defined]
        generator = plugin.create(builder, decoder, self._ref.decoder_module(builder.target.seed))
        loop = GenerationLoop(generator, decoder, builder.target)
        return Executable(loop.graph, loop)

    def _build_in(self, layout: str, transfers: bool) -> BuiltProgram:
        self._builder = self._asked.in_format(layout)
        self._batch = load_arrays(self._ref.inputs, Path(self._ref.folder))
        began = time.perf_counter()
        executable = self._new_loop(self._decoder)
        executable.feed(self._batch)
        seconds = {"conversion": time.perf_counter() - began}
        loop = executable.runner
        generator = self._generator = loop.program.native
        seconds |= time_first_calls(loop, [_PHASES], generator.compiles)
        loop.caveat, loop.cpu_operators = generator.caveat, generator.cpu_operators
        return BuiltProgram(self._builder, executable, loop, seconds)

    def check(self, reference_data: str) -> Parity:
        data = ReferenceData(Path(reference_data))
        if self._generator.uses_fixed_graphs and (cause := data.notes.fixed_cache_obstacle):
            raise Unsupported(f"only engines that read ONNX can run this decoder: {cause}")
        with seldom_collecting():
            parity = check_generation(
                self._builder, self._decoder, data, self._executable, self._new_loop
            )
        release_freed_memory()
        return parity

    def block(
        self, phases: tuple[str, ...], step_ms: float, block_ms: float, calls: int = 1
    ) -> BlockReply:
        samples = super().block(phases, step_ms, block_ms, calls).samples
        samples["decode"] = [ms / self._decoder.new_tokens for ms in samples["decode"]]
        return BlockReply(samples)

    def check_finite(self) -> None:
        if np.isnan(self._generator.logits()).any():
            raise Inconclusive("the logits became NaN during timing, which alters speed")

    def read_bandwidth(self) -> float:
        return read_bandwidth(self._builder)
