"""Runs a transformers model with the caller's cache, through the library's attention interface."""

import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, DynamicCache, EncoderDecoderCache

from samegraph.errors import BadModel
from samegraph.generation.contracts import Attend

_IMPLEMENTATION = "samegraph"
# The options of attention that no backend's kernel has, by transformers' names for them.
_UNSUPPORTED = {"softcap": "soft-capped attention", "s_aux": "attention sinks"}
# The cache of the call under way. Not every model passes extra arguments on to its attention.
_CALL: dict[str, Any] = {}


class _PlaceholderCache(DynamicCache):
    """Tells an encoder-decoder how long the cache is, and keeps the new keys and values aside.

    T5 sizes its position bias by the keys that `update` returns, so those are placeholders of the
    cache's length.
    """

    def __init__(self, start: Tensor, key_count: int) -> None:
        super().__init__()
        self._start, self._key_count = start, key_count

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new = key, value
        placeholder = key[:, :, :1].expand(-1, -1, self._key_count, -1)
        return placeholder, placeholder

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self._start


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, what in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise BadModel(f"it has {what}, which generate does not support")
    scale = scaling or query.shape[3] ** -0.5
    attend, cache = _CALL["attend"], _CALL["cache"]
    if module.is_causal:
        key, value = cache.new if cache is not None else (key, value)
        window = sliding_window or 0
        mixed = attend(module.layer_idx, query, key, value, scale, position_bias, window)
    else:
        mixed = functional.scaled_dot_product_attention(
            query, key, value, position_bias, scale=scale
        )
    return mixed.transpose(1, 2), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class TransformersDecoder:
    """Implements `DecoderModule`. It changes the network's attention for good."""

    def __init__(self, network: Any) -> None:
        self.network = network
        for layer in network.modules():
            if hasattr(layer, "experts"):
                raise BadModel("it is a mixture of experts, which generate does not support")
            if hasattr(layer, "config"):
                layer.config._attn_implementation = _IMPLEMENTATION
        self._parameters = set(inspect.signature(network.forward).parameters)

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        key_count: int,
        attend: Attend,
        logits_to_keep: Tensor,
        source: Tensor | None = None,
        encoded: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        if not self.network.config.is_encoder_decoder:
            _CALL.update(attend=attend, cache=None)
            inputs = {
                "input_ids": tokens,
                "position_ids": positions,
                "logits_to_keep": logits_to_keep,
            }
            return self.network(**inputs, use_cache=False).logits, []
        own, cross = _PlaceholderCache(positions[0, 0], key_count), DynamicCache()
        cache = EncoderDecoderCache(own, cross)
        _CALL.update(attend=attend, cache=own)
        if source is None:
            pairs = zip(encoded[::2], encoded[1::2], strict=True)
            cross.layers = [SimpleNamespace(keys=keys, values=values) for keys, values in pairs]
            cache.is_updated = dict.fromkeys(range(len(cross.layers)), True)
            # With the keys and values at hand, the encoder's states are not read.
            states = encoded[0][:, 0]
        else:
            states = self.network.get_encoder()(source)[0]
        inputs = {"decoder_input_ids": tokens, "encoder_outputs": (states,), "use_cache": True}
        inputs["cache" if "cache" in self._parameters else "past_key_values"] = cache
        if "decoder_position_ids" in self._parameters:
            inputs["decoder_position_ids"] = positions
        logits = self.network(**inputs).logits.index_select(1, logits_to_keep)
        return logits, [x for layer in cross.layers for x in (layer.keys, layer.values)]


def uncached_logits(network: Any, tokens: Tensor, source: Tensor | None) -> Tensor:
    """The logits of all tokens, from the network's own attention and without a cache."""
    if source is None:
        return network(input_ids=tokens, use_cache=False).logits
    return network(source, decoder_input_ids=tokens, use_cache=False).logits
