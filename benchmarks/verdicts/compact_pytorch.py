"""PyTorch's runner, with equal samples of each saved activation stored once.

The gate fills a large batch with copies of two samples, so this verifies batches whose
activations do not fit in memory. Backward gets the same values back, and runs the same kernels.
"""

from dataclasses import dataclass
from typing import cast

import torch

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.plugins import load_plugin

_plain = load_plugin("runners.pytorch.runner")
configure = _plain.configure
_MAX_DISTINCT_SAMPLES = 8


@dataclass(frozen=True)
class _Packed:
    distinct: list[torch.Tensor]
    order: list[int]
    """Which of the distinct samples each sample is."""
    strides: tuple[int, ...]


def _pack(tensor: torch.Tensor) -> _Packed | torch.Tensor:
    if tensor.dim() != 4 or tensor.is_leaf:
        return tensor.detach()
    distinct: list[torch.Tensor] = []
    order = []
    for sample in tensor.detach():
        matches = (place for place, known in enumerate(distinct) if torch.equal(known, sample))
        order.append(next(matches, len(distinct)))
        if order[-1] == _MAX_DISTINCT_SAMPLES:
            return tensor.detach()
        if order[-1] == len(distinct):
            distinct.append(sample.clone())
    return _Packed(distinct, order, tensor.stride())


def _unpack(packed: _Packed | torch.Tensor) -> torch.Tensor:
    if isinstance(packed, torch.Tensor):
        return packed
    shape = (len(packed.order), *packed.distinct[0].shape)
    tensor = torch.empty_strided(shape, packed.strides, dtype=packed.distinct[0].dtype)
    for sample, place in zip(tensor, packed.order, strict=True):
        sample.copy_(packed.distinct[place])
    return tensor


class _CompactForward(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> object:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            return self.module(*inputs)


def create(program: Program, target: Target) -> Runner:
    runner = _plain.PyTorchRunner(program, target)
    runner.wrap_module(_CompactForward)
    return cast(Runner, runner)
