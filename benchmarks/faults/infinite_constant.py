"""litert-torch replaces an infinite constant by a finite one."""

import litert_torch
import torch

from .verdict import conclude


class Masked(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mask


module, x = Masked().eval(), torch.ones(2)
confirmation = module(x).numpy()  # first, since the conversion also changes the module
result = litert_torch.convert(module, (x,))(x.numpy())
conclude([1, -torch.inf], "PyTorch", confirmation, result)
