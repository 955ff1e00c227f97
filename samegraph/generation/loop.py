"""The generation loop that every backend is checked and timed in."""

import numpy as np

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Inconclusive
from samegraph.generation.contracts import Generator
from samegraph.generation.decoder import LOGITS, SOURCE, TOKENS, Decoder
from samegraph.graph.model import Array, Arrays, Graph


class GenerationLoop(Runner):
    """Runs a generator on forced tokens: each step gets the next given token, whatever it chose.

    That way all backends do the same work, even where rounding makes them choose differently.
    """

    def __init__(self, generator: Generator, decoder: Decoder, target: Target) -> None:
        inputs = (TOKENS, SOURCE) if decoder.encoder_file else (TOKENS,)
        super().__init__(Program(Graph((), {}, inputs, (LOGITS,)), generator, {}), target)
        self.generator = generator
        self._prompt_tokens = decoder.prompt_tokens

    def feed(self, inputs: Arrays) -> None:
        tokens, length = inputs[TOKENS], self._prompt_tokens
        self._prompt, self._source = tokens[:, :length], inputs.get(SOURCE)
        self._steps = [(tokens[:, n : n + 1], n) for n in range(length, tokens.shape[1])]

    def prefill(self) -> None:
        """Get the first token."""
        self.generator.prefill(self._prompt, self._source)

    def decode(self) -> None:
        """Take every step, after `prefill`."""
        for tokens, position in self._steps:
            self.generator.step(tokens, position)

    def inference(self) -> None:
        """Run both phases, and keep the logits of every call for `outputs`."""
        logits = [self._logits_behind(self.generator.prefill(self._prompt, self._source))]
        for tokens, position in self._steps:
            logits.append(self._logits_behind(self.generator.step(tokens, position)))
        self._logits = np.stack(logits, 1).astype(np.float32)

    def _logits_behind(self, chosen: Array) -> Array:
        """The last call's logits, of which the tokens that it has `chosen` must be the argmax."""
        logits = self.generator.logits()
        if (np.take_along_axis(logits, chosen.reshape(-1, 1), 1) < logits).any():
            raise Inconclusive("it chose a token that does not have the largest logit")
        return logits

    def outputs(self) -> Arrays:
        return {LOGITS: self._logits}

    def synchronize(self) -> None:
        """A generator returns only once its token is on the host."""

    def weight_types(self) -> list[str] | None:
        return self.generator.weight_types()

    def allocator_peak(self) -> int | None:
        return self.generator.allocator_peak()
