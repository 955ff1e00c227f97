"""Puts a module on its device, in its precision and layout."""

from collections.abc import Iterable

import torch
from torch import nn

from samegraph.config.precisions import HALF_TYPES, check_device_has, is_narrow
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph

_AMPERE = 8
_WIDEST_VECTOR = 16  # float32 values, with AVX-512


def data_formats(graph: Graph, target: Target) -> tuple[str, ...]:
    if not any(len(node.attributes["kernel"]) == 2 for node in graph.nodes_of("Conv")):
        return ("nchw",)
    if target.device == "cpu" and graph.training and _overruns_channels_last(graph):
        return ("nchw",)
    # oneDNN is faster channels-last. cuDNN is so only with tensor cores.
    is_last = (
        target.precision != Precision.FP64
        if target.device == "cpu"
        else is_narrow(target.precision)
    )
    return ("nhwc", "nchw") if is_last else ("nchw", "nhwc")


def _overruns_channels_last(graph: Graph) -> bool:
    """oneDNN writes past a buffer in the weight gradient of a strided 1x1 convolution that has
    fewer channels than a vector holds (https://github.com/uxlfoundation/oneDNN/issues/6035).
    """
    return any(
        set(node.attributes["kernel"]) == {1}
        and max(node.attributes["strides"]) > 1
        and 1 < graph.types[node.inputs[1]].shape[1] < _WIDEST_VECTOR
        for node in graph.nodes_of("Conv")
    )


def master_type(target: Target) -> torch.dtype:
    """Return the dtype of the inputs, the outputs and the weights that train."""
    return torch.float64 if target.precision == Precision.FP64 else torch.float32


def place(module: nn.Module, target: Target, keeps_float64: bool = False) -> None:
    """Move a module to the device, and convert its floats to the `master_type`."""
    _check_precision(target)
    is_converted = target.precision == Precision.FP64 or not keeps_float64
    module.to(target.device, master_type(target) if is_converted else None)
    set_format(module, target.data_format)


def _check_precision(target: Target) -> None:
    device, precision = target.device, target.precision
    check_device_has(precision, device)
    needs_ampere = device == "cuda" and precision in (Precision.TF32, Precision.BF16)
    if needs_ampere and torch.cuda.get_device_capability()[0] < _AMPERE:
        raise Unsupported(f"{precision} needs a GPU of compute capability {_AMPERE}.0 or more")


def set_format(module: nn.Module, data_format: str) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = in_format(tensor.data, data_format)


def in_format(tensor: torch.Tensor, data_format: str) -> torch.Tensor:
    order = torch.channels_last if data_format == "nhwc" else torch.contiguous_format
    return tensor.to(memory_format=order) if tensor.dim() == 4 else tensor


def store_in_half(weights: Iterable[torch.Tensor], target: Target) -> None:
    """Round weights once for fp16 or bf16 inference, where autocast would do so at each call."""
    if target.precision in HALF_TYPES:
        for weight in weights:
            weight.data = weight.data.to(getattr(torch, HALF_TYPES[target.precision]))
