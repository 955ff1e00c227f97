"""PyTorch's ONNX exporter turns the mean of scatter_reduce into another reduction."""

import torch
from onnx.reference import ReferenceEvaluator

from .verdict import conclude


class ScatterMean(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        indices = torch.zeros(2, dtype=torch.int64)
        return torch.zeros(1).scatter_reduce(0, indices, x, "mean", include_self=False)


module, x = ScatterMean().eval(), torch.tensor([2.0, 6.0])
model = torch.onnx.export(module, (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
result = ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0]
conclude([(2 + 6) / 2], "the module itself", module(x).numpy(), result)
