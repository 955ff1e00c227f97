"""Explains the failure of a file that declares a free batch size, but has one built in."""

from collections.abc import Mapping
from typing import Any

import onnx

from samegraph.graph.builder import Tensor
from samegraph.onnx_io.inputs import Inputs


def baked_batch_message(node: str, x: Tensor, shape: Tensor, inputs: Inputs) -> str | None:
    """The message for a Reshape whose constant shape seems to hold another batch size, or None.

    Such a Reshape may well succeed, and leave a later node to fail.
    """
    batch = inputs.batch_size
    # Take the first size of the new shape, or 0 if the shape is a scalar's.
    wanted = (*shape.ints(), 0)[0]
    is_suspect = x.value is None and x.shape[:1] == (batch,) and 0 < wanted != batch
    if not (is_suspect and inputs.has_free_batch):
        return None
    return (
        f"it declares a free batch size, but node {node} (Reshape) has {wanted} baked into"
        f" its shape {shape.ints()}; export it again, or give --batch-size {wanted}"
    )


def has_declared_sizes(graph: onnx.GraphProto, tensors: Mapping[str, Any]) -> bool:
    """Whether each free axis of an output has the size of the inputs' axis with the same name."""
    given, made = _named_sizes(graph.input, tensors), _named_sizes(graph.output, tensors)
    return all(made.get(name, size) == size for name, size in given.items())


def _named_sizes(values: Any, tensors: Mapping[str, Any]) -> dict[str, int]:
    return {
        dim.dim_param: size
        for value in values
        if isinstance(tensor := tensors.get(value.name), Tensor)
        for dim, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=False)
        if dim.dim_param
    }
