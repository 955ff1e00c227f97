"""A control for `generate`: onnxruntime-genai's own greedy loop, on the folder of its export."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from samegraph.generation.contracts import Generator
from samegraph.generation.decoder import LOGITS, Decoder
from samegraph.graph.model import Array


class Control(Generator):
    def __init__(self, decoder: Decoder, threads: int) -> None:
        sys.path.append(os.environ["CONTROL_PACKAGES"])
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        config = genai.Config(str(Path(decoder.file).parent))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._vocabulary = decoder.graph("step").types[LOGITS].shape[-1]
        self._genai, self._model = genai, genai.Model(config)
        self._settings = genai.GeneratorParams(self._model)
        length = decoder.capacity + 1
        self._settings.set_search_options(do_sample=False, min_length=length, max_length=length)

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        self._generator = self._genai.Generator(self._model, self._settings)
        self._generator.append_tokens(prompt[0].astype(np.int32))
        return self.step(prompt, 0)

    def step(self, tokens: Array, position: int) -> Array:
        self._generator.generate_next_token()
        return np.asarray(self._generator.get_next_tokens())

    def logits(self) -> Array:
        """A placeholder, since a control is not verified."""
        return np.zeros((1, self._vocabulary), np.float32)


def create(builder: Any, decoder: Decoder, load_module: Any) -> Generator:
    return Control(decoder, builder.target.threads)
