"""Generates eagerly from a model's own module, or from the graphs of an ONNX file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samegraph.backends.contracts import Program
from samegraph.backends.executable import ProgramBuilder
from samegraph.config.settings import Target
from samegraph.generation.contracts import DecoderModule, Generator, LoadModule
from samegraph.generation.decoder import Decoder
from samegraph.generation.graph_generator import Function, GraphGenerator
from samegraph.graph.model import Array


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    if load_module:
        return ModuleGenerator(load_module(), decoder, builder.target)
    return GeneratedCodeGenerator(builder, decoder)


def _allocator_peak(target: Target) -> int | None:
    return int(torch.cuda.max_memory_allocated()) if target.device == "cuda" else None


class FixedCache:
    """Implements `Attend` on tensors that are allocated once, and reads their first `key_count`."""

    def __init__(self, tensors: Sequence[Tensor], positions: Tensor, key_count: int) -> None:
        self._tensors, self._positions, self._key_count = tensors, positions, key_count
        self.is_all_written = True
        """Whether the queries are the last of those `key_count` tokens."""

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        bias: Tensor | None,
        window: int,
    ) -> Tensor:
        count = self._key_count
        keys = self._tensors[2 * layer].index_copy_(2, self._positions, key)[:, :, :count]
        values = self._tensors[2 * layer + 1].index_copy_(2, self._positions, value)[:, :, :count]
        # The fastest kernels take no mask, but they can apply the causal one of a whole prompt.
        needs_mask = not self.is_all_written or bias is not None or 0 < window < count
        mask = self._mask(bias, window) if needs_mask else None
        is_causal = not needs_mask and query.shape[2] > 1
        grouping = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
        return functional.scaled_dot_product_attention(
            query, keys, values, mask, is_causal=is_causal, scale=scale, **grouping
        )

    def _mask(self, bias: Tensor | None, window: int) -> Tensor:
        keys = torch.arange(self._key_count, device=self._positions.device)
        distances = self._positions[None, None, :, None] - keys
        is_seen = (distances >= 0) & (distances < window) if window else distances >= 0
        return is_seen if bias is None else bias.masked_fill(~is_seen, -torch.inf)


class ModuleGenerator(Generator):
    """Calls the module for each token, as transformers' `generate` does."""

    def __init__(self, module: DecoderModule, decoder: Decoder, target: Target) -> None:
        self._module, self._target = module, target
        module.network.to(target.device)
        empty = decoder.empty_cache(decoder.capacity).values()
        self._cache = [self._on_device(array) for array in empty]
        self._positions = torch.arange(decoder.capacity, device=target.device)
        self._encoded: list[Tensor] = []

    def _on_device(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._target.device)

    @torch.inference_mode()
    def prefill(self, prompt: Array, source: Array | None) -> Array:
        return self._next_token(self._call(prompt, 0, source))

    @torch.inference_mode()
    def step(self, tokens: Array, position: int) -> Array:
        return self._next_token(self._call(tokens, position))

    def _call(self, tokens: Array, start: int, source: Array | None = None) -> Tensor:
        batch, length = tokens.shape
        end = start + length
        positions, last = self._positions[start:end], self._positions[length - 1 : length]
        attend = FixedCache(self._cache, positions, end)
        inputs = self._on_device(tokens), positions.expand(batch, -1), end, attend, last
        if source is None:
            return self._module(*inputs, None, self._encoded)[0]
        logits, self._encoded = self._module(*inputs, self._on_device(source))
        return logits

    def _next_token(self, logits: Tensor) -> Array:
        self._logits = logits[:, -1]
        return np.asarray(self._logits.argmax(1).cpu())

    def logits(self) -> Array:
        return np.array(self._logits.cpu().numpy())

    def allocator_peak(self) -> int | None:
        return _allocator_peak(self._target)


class GeneratedCodeGenerator(GraphGenerator):
    def on_device(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.target.device)

    def on_host(self, tensor: Tensor) -> Array:
        return np.array(tensor.cpu().numpy())

    def _wrapped(self, module: torch.nn.Module, is_step: bool) -> Any:
        """What to call in the module's place."""
        return module

    def function(self, program: Program, weights: list[Any], is_step: bool) -> Function:
        module = self._wrapped(program.native, is_step)

        def run(cache: list[Tensor], others: list[Any]) -> Any:
            tensors = (x if isinstance(x, Tensor) else self.on_device(x) for x in others)
            with torch.inference_mode():
                return module(*weights, *cache, *tensors)

        return run

    def allocator_peak(self) -> int | None:
        return _allocator_peak(self.target)
