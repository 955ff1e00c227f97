"""Generates from a decoder's ONNX file, with the cache bound to the session on the device."""

import numpy as np
import onnxruntime as ort

from samegraph.backends.executable import ProgramBuilder
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.generation.contracts import Generator, LoadModule
from samegraph.generation.decoder import LOGITS, SOURCE, Decoder
from samegraph.graph.model import Array

from .kernels import weight_types
from .placement import PlacementWatch
from .runner import on_device
from .sessions import open_session, refusing, session_options, uses_optional_provider


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    if builder.target.device == "mps":
        raise Unsupported("Core ML needs fixed shapes, which a decoder does not have")
    return OnnxRuntimeGenerator(decoder, builder.target)


class OnnxRuntimeGenerator(Generator):
    """Binds the cache's inputs and outputs to one buffer, if the file allows.

    Otherwise each step's outputs become the next step's inputs.
    """

    _logits: Array

    def __init__(self, decoder: Decoder, target: Target) -> None:
        self._decoder, self._target = decoder, target
        self._memory = "cuda" if target.device == "cuda" else "cpu"
        self._watches: list[PlacementWatch] = []
        self._buffers: list[ort.OrtValue] = []
        self._session = self._opened(decoder.file)
        self._encoder = self._opened(decoder.encoder_file) if decoder.encoder_file else None
        self._binding = self._session.io_binding()
        # `get_outputs` lists the outputs in the order in which they were first bound.
        self._binding.bind_output(LOGITS)
        if target.device == "cuda" and "logits_to_keep" not in decoder.input_dtypes:
            self._warn("prefill includes copying the logits of the whole prompt to the host")
        if not decoder.writes_in_place:
            self._warn("the file copies its cache in each step, to append to it")
            return
        for name, array in decoder.empty_cache(decoder.capacity).items():
            buffer = on_device(array, self._memory)
            self._binding.bind_ortvalue_input(name, buffer)
            self._binding.bind_ortvalue_output(decoder.cache[name].output, buffer)
            self._buffers.append(buffer)

    def _warn(self, caveat: str) -> None:
        self.caveat = "; ".join(filter(None, (self.caveat, caveat)))

    def _opened(self, file: str) -> ort.InferenceSession:
        options = session_options(self._target)
        with refusing("load the file"):
            if self._target.device == "cpu" and not uses_optional_provider(self._target):
                return open_session(file, self._target, options)
            self._watches.append(PlacementWatch())
            return self._watches[-1].open(file, self._target, options)

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        if self._encoder:
            binding = self._encoder.io_binding()
            binding.bind_cpu_input(SOURCE, np.array(source))
            for name in self._decoder.encoded:
                binding.bind_output(name, self._memory)
            self._encoder.run_with_iobinding(binding)
            for name, value in zip(self._decoder.encoded, binding.get_outputs(), strict=True):
                self._binding.bind_ortvalue_input(name, value)
        if not self._decoder.writes_in_place:
            for name, array in self._decoder.empty_cache(0).items():
                self._binding.bind_cpu_input(name, array)
        token = self._run(prompt, 0)
        if self._decoder.writes_in_place:
            # Steps then need no `get_outputs`, which would also wrap every tensor of the cache.
            self._logits = self._logits.copy()
            self._step_logits = ort.OrtValue.ortvalue_from_numpy(self._logits[:, None])
            self._binding.bind_ortvalue_output(LOGITS, self._step_logits)
        return token

    def step(self, tokens: Array, position: int) -> Array:
        token = self._run(tokens, position)
        if self._watches:
            self._report_fallback()
        return token

    def _report_fallback(self) -> None:
        """Record the operators that the provider has left to ONNX Runtime's own CPU kernels."""
        operators = sorted({name for watch in self._watches for name in watch.finish()})
        self._watches.clear()
        if self._target.device != "cpu":
            self.cpu_operators = operators
        elif operators:
            self._warn(f"its provider left {', '.join(operators)} to the default CPU provider")

    def _run(self, tokens: Array, position: int) -> Array:
        decoder, binding = self._decoder, self._binding
        inputs = decoder.inputs_for(tokens, position)
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        if position and decoder.writes_in_place:
            self._session.run_with_iobinding(binding)
            return np.asarray(self._logits.argmax(1))
        # A binding keeps the last call's arrays, whose shapes may not fit.
        binding.bind_output(LOGITS)
        if not decoder.writes_in_place:
            for each in decoder.cache.values():
                binding.bind_output(each.output, self._memory)
        self._session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        if not decoder.writes_in_place:
            for name, value in zip(decoder.cache, cache, strict=True):
                binding.bind_ortvalue_input(name, value)
        self._logits = logits.numpy()[:, -1]
        return np.asarray(self._logits.argmax(1))

    def logits(self) -> Array:
        return np.array(self._logits)

    def weight_types(self) -> list[str]:
        # Another provider compiles the nodes into kernels that cannot be looked into.
        if uses_optional_provider(self._target):
            return []
        return weight_types(self._decoder.file, self._target, open_session)
