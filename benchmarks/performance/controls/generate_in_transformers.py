"""A control for `generate`: transformers' own `generate`, greedy and with its default cache.

It cannot be stepped, so `prefill` generates one token and the last `step` generates them all.
"""

import os
from typing import Any

import numpy as np
import torch
import transformers

from samegraph.generation.contracts import Generator
from samegraph.generation.decoder import Decoder
from samegraph.graph.model import Array


class Control(Generator):
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        name = os.environ["CONTROL_MODEL"]
        self._network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def _generate(self, count: int) -> Array:
        made = self._network.generate(
            self._prompt,
            attention_mask=torch.ones_like(self._prompt),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
        )
        assert made.shape[1] == self._prompt.shape[1] + count
        return np.asarray(made[:, -1])

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        self._prompt = torch.tensor(prompt)
        return self._generate(1)

    def step(self, tokens: Array, position: int) -> Array:
        is_last = position == self._decoder.capacity - 1
        return self._generate(1 + self._decoder.new_tokens) if is_last else tokens

    def logits(self) -> Array:
        """A placeholder, since a control is not verified."""
        return np.zeros((1, self._network.config.vocab_size), np.float32)


def create(builder: Any, decoder: Decoder, load_module: Any) -> Generator:
    return Control(decoder)
