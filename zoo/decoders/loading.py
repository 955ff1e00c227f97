"""Loads a language model's PyTorch module as a decoder."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel
from samegraph.generation.contracts import DecoderModule
from samegraph.graph.model import Array

from ..networks.llama import Llama, LlamaDecoder
from ..sources import load

_NO_LANGUAGE_MODEL = (
    "{} does not generate: it must be a causal or encoder-decoder language model of transformers,"
    " the zoo's llama_small, or an ONNX file with past_key_values inputs"
)


def language_model(spec: ModelSpec, seed: int) -> Any:
    """Build the model's network, in `eval()`. Raises `BadModel` unless it generates."""
    network = load(spec, seed).network.float().eval().requires_grad_(False)
    if not (isinstance(network, Llama) or getattr(network, "can_generate", bool)()):
        raise BadModel(_NO_LANGUAGE_MODEL.format(type(network).__name__))
    return network


def as_decoder(network: Any) -> DecoderModule:
    """Make a `language_model` use the caller's cache."""
    if isinstance(network, Llama):
        return LlamaDecoder(network)
    from .from_transformers import TransformersDecoder

    return TransformersDecoder(network)


@torch.no_grad()
def own_logits(network: Any, tokens: Array, source: Array | None) -> Array:
    """The logits of all tokens, from a `language_model` as it was written and without a cache."""
    logits: Tensor
    if isinstance(network, Llama):
        logits = network(torch.tensor(tokens))
    else:
        from .from_transformers import uncached_logits

        encoders_input = None if source is None else torch.tensor(source)
        logits = uncached_logits(network, torch.tensor(tokens), encoders_input)
    return np.asarray(logits)
