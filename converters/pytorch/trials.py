"""Runs a program once, to check that third-party code still works after a change to it."""

import torch

from samegraph.backends.contracts import Program
from samegraph.config.precisions import HALF_TYPES
from samegraph.config.settings import Target
from samegraph.graph.model import TensorType

from .placement import in_format, master_type


def run_once(program: Program, target: Target, in_half: bool = False) -> list[torch.Tensor]:
    """Run the program on a synthetic batch, the same one each time."""
    graph = program.graph
    random = torch.Generator().manual_seed(0)

    def made_up(kind: TensorType) -> torch.Tensor:
        if kind.is_float:
            return torch.randn(kind.shape, generator=random).to(master_type(target))
        return torch.zeros(kind.shape, dtype=getattr(torch, kind.dtype))

    batch = (made_up(graph.types[name]).to(target.device) for name in graph.inputs)
    half = getattr(torch, HALF_TYPES[target.precision]) if in_half else None
    with torch.no_grad(), torch.autocast(target.device, half, enabled=in_half):
        return list(program.native(*(in_format(x, program.data_format) for x in batch)))


def trial_outputs(
    program: Program, target: Target, in_half: bool = False
) -> list[torch.Tensor] | None:
    """Like `run_once`, but return None on any failure."""
    try:
        return run_once(program, target, in_half)
    except Exception:
        return None
