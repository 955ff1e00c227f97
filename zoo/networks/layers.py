"""Layers that export as one ONNX node. PyTorch's exporter would take them apart, and then no
framework could use its own kernel.
"""

import torch
from torch import nn


class LocalResponseNorm(nn.LocalResponseNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(x)
        settings = {"size": self.size, "alpha": self.alpha, "beta": self.beta, "bias": self.k}
        return torch.onnx.ops.symbolic("LRN", (x,), settings, dtype=x.dtype, shape=x.shape)


class ReluRnn(nn.RNN):
    """One layer, from samples of steps to the last state."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__(features, width, nonlinearity="relu", batch_first=True)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(steps)[1][0]
        biases = torch.cat([self.bias_ih_l0, self.bias_hh_l0])
        states = torch.onnx.ops.symbolic(
            "RNN",
            (steps.transpose(0, 1), self.weight_ih_l0[None], self.weight_hh_l0[None], biases[None]),
            {"hidden_size": self.hidden_size, "activations": ["Relu"]},
            dtype=steps.dtype,
            shape=(steps.shape[1], 1, steps.shape[0], self.hidden_size),
        )
        return states[-1, 0]
