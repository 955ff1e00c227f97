"""Arithmetic and changes of shape."""

import torch
from torch import Tensor

from .table import OPERATORS

OPERATORS.register("Add")(torch.add)
OPERATORS.register("Mul")(torch.mul)
OPERATORS.register("ReduceSum")(torch.sum)
OPERATORS.register("Reshape")(torch.reshape)


@OPERATORS.register("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)
