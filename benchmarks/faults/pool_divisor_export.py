"""PyTorch's ONNX exporter drops the divisor_override of an average pool."""

import torch
from onnx.reference import ReferenceEvaluator

from .verdict import conclude

module, x = torch.nn.AvgPool2d(2, divisor_override=2).eval(), torch.ones(1, 1, 2, 2)
model = torch.onnx.export(module, (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
result = ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0]
conclude([4 / 2], "the module itself", module(x).numpy(), result)
