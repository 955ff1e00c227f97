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
from .placement import PlacementWatch, fallback_caveat
from .runner import on_device
from .sessions import open_session, refusing, session_options, uses_optional_provider


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    if builder.target.device == "mps":
        raise Unsupported("Core ML needs fixed shapes, which a decoder does not have")
    kind = InPlaceGenerator if decoder.writes_in_place else AppendingGenerator
    return kind(decoder, builder.target)


class _SessionGenerator(Generator):
    """Runs the encoder and the decoder through I/O binding. Subclasses bind the cache."""

    _logits: Array

    def __init__(self, decoder: Decoder, target: Target) -> None:
        self._decoder, self._target = decoder, target
        self._memory = "cuda" if target.device == "cuda" else "cpu"
        is_watched = target.device != "cpu" or uses_optional_provider(target)
        self._watch = PlacementWatch() if is_watched else None
        self._session = self._opened(decoder.file)
        self._encoder = self._opened(decoder.encoder_file) if decoder.encoder_file else None
        self._binding = self._session.io_binding()
        # `get_outputs` lists the outputs in the order in which they were first bound.
        self._binding.bind_output(LOGITS)
        if target.device == "cuda" and "logits_to_keep" not in decoder.input_dtypes:
            self._warn("prefill includes copying the logits of the whole prompt to the host")

    def _warn(self, caveat: str) -> None:
        self.caveat = "; ".join(filter(None, (self.caveat, caveat)))

    def _opened(self, file: str) -> ort.InferenceSession:
        opener = self._watch.open if self._watch else open_session
        with refusing("load the file"):
            return opener(file, self._target, session_options(self._target))

    def _encode(self, source: Array | None) -> None:
        """Run the encoder, if there is one, and bind its outputs to the decoder's inputs."""
        if not self._encoder:
            return
        binding = self._encoder.io_binding()
        binding.bind_cpu_input(SOURCE, np.array(source))
        for name in self._decoder.encoded:
            binding.bind_output(name, self._memory)
        self._encoder.run_with_iobinding(binding)
        for name, value in zip(self._decoder.encoded, binding.get_outputs(), strict=True):
            self._binding.bind_ortvalue_input(name, value)

    def _bind_inputs(self, tokens: Array, position: int) -> None:
        # The binding refers to these arrays, and does not copy them.
        self._inputs = self._decoder.inputs_for(tokens, position)
        for name, array in self._inputs.items():
            self._binding.bind_cpu_input(name, array)

    def _run(self, position: int) -> None:
        self._session.run_with_iobinding(self._binding)
        if self._watch and position:
            self._report_fallback(self._watch.finish())
            self._watch = None

    def _report_fallback(self, operators: list[str]) -> None:
        if self._target.device != "cpu":
            self.cpu_operators = operators
        elif operators:
            self._warn(fallback_caveat(self._target, operators))

    def logits(self) -> Array:
        return np.array(self._logits)

    def weight_types(self) -> list[str]:
        return weight_types(self._decoder.file, self._target, open_session)


class InPlaceGenerator(_SessionGenerator):
    """Binds each input of the cache and its output to one buffer."""

    def __init__(self, decoder: Decoder, target: Target) -> None:
        super().__init__(decoder, target)
        empty = decoder.empty_cache(decoder.capacity)
        self._cache = {name: on_device(array, self._memory) for name, array in empty.items()}
        for name, buffer in self._cache.items():
            self._binding.bind_ortvalue_input(name, buffer)
            self._binding.bind_ortvalue_output(decoder.cache[name].output, buffer)
        self._tokens = np.zeros((decoder.batch_size, 1), decoder.input_dtypes["input_ids"])
        positions = range(decoder.prompt_tokens, decoder.capacity)
        self._step_inputs = {position: self._inputs_at(position) for position in positions}

    def _inputs_at(self, position: int) -> dict[str, ort.OrtValue]:
        """A step's inputs. Making them in each step would take 2% of a small 4-bit model's time."""
        arrays = self._decoder.inputs_for(self._tokens, position) | {"input_ids": self._tokens}
        return {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        self._encode(source)
        # A binding keeps the last call's arrays, whose shapes may not fit.
        self._binding.bind_output(LOGITS)
        self._bind_inputs(prompt, 0)
        self._run(0)
        self._logits = self._binding.get_outputs()[0].numpy()[:, -1].copy()
        # Steps write into this array, since `get_outputs` would wrap every tensor of the cache.
        self._step_logits = ort.OrtValue.ortvalue_from_numpy(self._logits[:, None])
        self._binding.bind_ortvalue_output(LOGITS, self._step_logits)
        return np.asarray(self._logits.argmax(1))

    def step(self, tokens: Array, position: int) -> Array:
        self._tokens[:] = tokens
        for name, value in self._step_inputs[position].items():
            self._binding.bind_ortvalue_input(name, value)
        self._run(position)
        return np.asarray(self._logits.argmax(1))


class AppendingGenerator(_SessionGenerator):
    """Binds each call's longer cache as the next call's input."""

    def __init__(self, decoder: Decoder, target: Target) -> None:
        super().__init__(decoder, target)
        self._warn("the file copies its cache in each step, to append to it")

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        self._encode(source)
        for name, array in self._decoder.empty_cache(0).items():
            self._binding.bind_cpu_input(name, array)
        return self.step(prompt, 0)

    def step(self, tokens: Array, position: int) -> Array:
        # A binding keeps the last call's arrays, whose shapes do not fit.
        self._binding.bind_output(LOGITS)
        for each in self._decoder.cache.values():
            self._binding.bind_output(each.output, self._memory)
        self._bind_inputs(tokens, position)
        self._run(position)
        logits, *cache = self._binding.get_outputs()
        for name, value in zip(self._decoder.cache, cache, strict=True):
            self._binding.bind_ortvalue_input(name, value)
        self._logits = logits.numpy()[:, -1]
        return np.asarray(self._logits.argmax(1))
