"""Moves a quantiser's inputs away from ties, where correct engines may round either way."""

import numpy as np
import onnx

from samegraph.graph.model import Array, Arrays
from samegraph.onnx_io.stored_types import HALF_DTYPES
from samegraph.parity.low_precision.groups import DYNAMIC_QUANTISERS, Nodes
from samegraph.parity.low_precision.tensors import QUANTIZE, FileTensors

# The furthest that a value may be from a quantised value, in steps. A tie is at 0.5.
_FURTHEST, _FURTHEST_IN_HALF = 0.4, 0.25
# Moving a value for one quantiser can bring it near a tie of another that reads the same tensor.
_PASSES = 3


def without_ties(inputs: Arrays, nodes: Nodes, tensors: FileTensors) -> Arrays:
    """Move each input that one of these nodes quantises, by at most a quarter of a step."""
    inputs = dict(inputs)
    quantisers = [x for x in nodes if x.op_type in (QUANTIZE, *DYNAMIC_QUANTISERS)]
    quantisers = [node for node in quantisers if node.input[0] in inputs]
    is_shared = len({node.input[0] for node in quantisers}) < len(quantisers)
    for _ in range(_PASSES if is_shared else 1):
        for node in quantisers:
            inputs[node.input[0]] = _moved(inputs[node.input[0]], node, tensors)
    return inputs


def _moved(values: Array, node: onnx.NodeProto, tensors: FileTensors) -> Array:
    x = values.astype(np.float64)
    if node.op_type == QUANTIZE:
        scale = _scale_of(node, x, tensors)
    else:
        x, scale = _with_exact_range(x)
    furthest = _FURTHEST_IN_HALF if tensors.dtype(node.input[0]) in HALF_DTYPES else _FURTHEST
    nearest = np.rint(x / scale)
    return np.asarray(
        (x / scale).clip(nearest - furthest, nearest + furthest) * scale, values.dtype
    )


def _scale_of(node: onnx.NodeProto, x: Array, tensors: FileTensors) -> Array:
    """A QuantizeLinear's scale, in a shape that broadcasts against its input."""
    scale = tensors.parameter(node.input[1]).astype(np.float64)
    if scale.size == 1:
        return scale.reshape(())
    attributes = {each.name: each.i for each in node.attribute}
    axis = attributes.get("axis", 1) % x.ndim
    if block_size := attributes.get("block_size"):
        return np.asarray(scale.take(np.arange(x.shape[axis]) // block_size, axis))
    return scale.reshape(-1, *(1,) * (x.ndim - axis - 1))


def _with_exact_range(x: Array) -> tuple[Array, Array]:
    """Shift the extremes of a dynamically quantised tensor onto steps. Also returns its scale.

    Its zero point is then a whole number before rounding.
    """
    low, high = min(x.min(), 0), max(x.max(), 0)
    if low == high:
        return x, np.ones(())
    scale = (high - low) / 255
    below = np.rint(-low / scale)
    new_low, new_high = -below * scale, (255 - below) * scale
    inside = x.clip(new_low, new_high)
    return np.where(x == low, new_low, np.where(x == high, new_high, inside)), np.asarray(scale)
