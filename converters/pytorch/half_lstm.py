"""Lets an LSTM train in fp16 on a processor for which oneDNN has that type.

PyTorch chooses oneDNN's LSTM for a float32 input, and that cannot train once autocast has rounded
it. For an input that is rounded already, it takes its own.
"""

from typing import Any

import torch
from torch import fx, nn

from samegraph.config.settings import Target
from samegraph.enums import Precision


def round_lstm_inputs(module: nn.Module, target: Target) -> None:
    is_fp16_on_cpu = target.device == "cpu" and target.precision == Precision.FP16
    if not is_fp16_on_cpu or not torch.backends.mkldnn.enabled:
        return
    for layer in module.modules():
        if isinstance(layer, nn.LSTM):
            layer.register_forward_pre_hook(lambda _, args: (*map(_rounded, args[:1]), *args[1:]))
        elif isinstance(layer, fx.GraphModule):
            for call in layer.graph.find_nodes(op="call_function", target=torch.lstm):
                with layer.graph.inserting_before(call):
                    call.update_arg(0, layer.graph.call_function(_rounded, call.args[:1]))
            layer.recompile()


def _rounded(sequence: Any) -> Any:
    return sequence.half() if torch.is_autocast_enabled("cpu") else sequence
