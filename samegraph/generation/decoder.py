"""Describes a language model as an ONNX decoder with a KV cache, at the sizes of one run.

*Prefill* runs the decoder on the prompt and fills the cache. A *step* runs it on one more token.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph, TensorType
from samegraph.graph.store import load_graph

LOGITS = "logits"
TOKENS = "tokens"
"""The name of the decoder's tokens: the prompt, and then those that the steps are given."""
SOURCE = "source"
"""The name of an encoder's input."""
CACHE_START = "cache_start"
"""The input that says where to write, which is added to a graph whose cache is made fixed."""
KNOWN_INPUTS = (
    *("input_ids", "attention_mask", "position_ids", "cache_position"),
    *("use_cache_branch", "logits_to_keep"),
)
"""The inputs that a decoder may have beside its cache."""


@dataclass(frozen=True)
class CacheTensor:
    """One layer's keys or values, with the axes (batch, heads, tokens, head size)."""

    output: str
    """The output that has it with the new tokens added."""
    heads: int
    head_size: int
    dtype: str
    window: int = 0
    """How many of the last tokens attention reads, or 0 for all."""


@dataclass(frozen=True)
class Decoder:
    """A decoder's ONNX file, its inputs and its canonical graphs."""

    file: str
    batch_size: int
    prompt_tokens: int
    """The length of the decoder's own prompt, which is 1 after a text encoder."""
    new_tokens: int
    input_dtypes: dict[str, str]
    """Those of the `KNOWN_INPUTS` that it has, with their dtypes."""
    cache: dict[str, CacheTensor]
    """The cache, by the names of its inputs."""
    writes_in_place: bool
    """Whether the file can write into a cache of fixed size. Otherwise it returns a longer copy."""
    encoder_file: str | None = None
    """The encoder, which turns `SOURCE` into the keys and values of cross-attention."""
    encoded: dict[str, TensorType] = field(default_factory=dict)
    """The encoder's outputs, which are inputs of the decoder under the same names."""
    graphs: dict[str, str] = field(default_factory=dict)
    """The paths of the canonical graphs.

    `prefill`, `step` and `encoder` are the files at this run's shapes. `whole` is one prefill of
    all tokens. `fixed_prefill` and `fixed_step` are for backends that need fixed shapes.
    """
    fixed_cache_obstacle: str | None = None
    """Why there are no graphs for backends that need fixed shapes."""

    @property
    def capacity(self) -> int:
        """The number of tokens in the cache after the last step."""
        return self.prompt_tokens + self.new_tokens

    def graph(self, name: str) -> Graph:
        """Load one of the `graphs`."""
        return load_graph(Path(self.graphs[name]))

    def cache_types(self, length: int) -> dict[str, TensorType]:
        """The type of each input of the cache, with room for this many tokens."""
        return {
            name: TensorType((self.batch_size, each.heads, length, each.head_size), each.dtype)
            for name, each in self.cache.items()
        }

    def empty_cache(self, length: int) -> Arrays:
        """A cache of zeros, with room for this many tokens."""
        return {name: np.zeros(x.shape, x.dtype) for name, x in self.cache_types(length).items()}

    def inputs_for(
        self, tokens: Array, start: int, mask_length: int | None = None, logit_count: int = 1
    ) -> Arrays:
        """The inputs other than the cache, for tokens that follow `start` earlier ones.

        The mask is padded with zeros to `mask_length`. Only the last `logit_count` tokens get
        logits.
        """
        batch, length = tokens.shape
        positions = np.arange(start, start + length)
        is_seen = np.arange(mask_length or start + length) < start + length
        values = {
            "input_ids": tokens,
            "attention_mask": np.broadcast_to(is_seen, (batch, is_seen.size)),
            "position_ids": np.broadcast_to(positions, (batch, length)),
            "cache_position": positions,
            "use_cache_branch": [start > 0],
            "logits_to_keep": np.arange(length - logit_count, length),
        }
        return {x: np.array(values[x], dtype, order="C") for x, dtype in self.input_dtypes.items()}

    def graph_inputs(self, graph: Graph, tokens: Array, start: int, logit_count: int = 1) -> Arrays:
        """The `inputs_for` one of the `graphs`, whose mask has a fixed length."""
        mask = graph.types.get("attention_mask")
        inputs = self.inputs_for(tokens, start, mask.shape[1] if mask else None, logit_count)
        if CACHE_START in graph.inputs:
            inputs[CACHE_START] = np.array([start], np.int64)
        return inputs
