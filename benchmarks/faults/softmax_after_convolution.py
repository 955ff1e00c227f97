"""After a convolution, ExecuTorch's XNNPACK takes a softmax over the channels, not the width."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

from .verdict import conclude

module = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.Softmax(dim=-1)).eval()
x = torch.ones(1, 1, 1, 4)
exported = torch.export.export(module, (x,))
lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
method = Runtime.get().load_program(lowered.to_executorch().buffer).load_method("forward")
# Each row has four equal values, whatever the weights are.
conclude([1 / 4] * 8, "PyTorch", module(x).detach().numpy(), method.execute((x,))[0].numpy())
