"""Generates with the decode step compiled. Prefill stays eager, as in transformers' `generate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samegraph.backends.executable import ProgramBuilder
from samegraph.config.settings import Target
from samegraph.generation.contracts import DecoderModule, Generator, LoadModule
from samegraph.generation.decoder import Decoder
from samegraph.graph.model import Array

from .backends import COMPILE_MODE
from .generation import FixedCache, GeneratedCodeGenerator, ModuleGenerator

_EAGER_PREFILL = "only the decode step is compiled, and prefill runs eagerly"


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    if load_module:
        return CompiledModuleGenerator(load_module(), decoder, builder.target)
    return CompiledCodeGenerator(builder, decoder)


def _compiled(function: Callable[..., Any], target: Target) -> Any:
    return torch.compile(
        function, fullgraph=True, dynamic=False, mode=COMPILE_MODE.value_in(target)
    )


class CompiledModuleGenerator(ModuleGenerator):
    """Each step attends to the whole cache through a mask, so that its shapes never change."""

    compiles = True
    caveat = _EAGER_PREFILL

    def __init__(self, module: DecoderModule, decoder: Decoder, target: Target) -> None:
        super().__init__(module, decoder, target)
        first = self._positions[:1].clone()

        def step(tokens: Tensor, position: Tensor, cache: Any, encoded: Any) -> Tensor:
            attend = FixedCache(cache, position, decoder.capacity)
            attend.is_all_written = False
            positions = position.expand(decoder.batch_size, 1)
            return module(tokens, positions, decoder.capacity, attend, first, None, encoded)[0]

        # CUDA graphs write only to tensors whose address is known to stay the same.
        for tensor in self._cache if target.device == "cuda" else ():
            torch._dynamo.mark_static_address(tensor)
        self._step = _compiled(step, target)

    @torch.inference_mode()
    def step(self, tokens: Array, position: int) -> Array:
        at = torch.tensor([position], device=self._target.device)
        return self._next_token(self._step(self._on_device(tokens), at, self._cache, self._encoded))


class CompiledCodeGenerator(GeneratedCodeGenerator):
    compiles = True
    caveat = _EAGER_PREFILL

    def _wrapped(self, module: torch.nn.Module, is_step: bool) -> Any:
        return _compiled(module, self.target) if is_step else module
