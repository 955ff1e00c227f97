"""Resizing along one axis, as the positions that each output reads and their weights."""

import math
from dataclasses import dataclass

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.model import Array
from samegraph.graph.sketch import Tensor

_MOST_TAPS = 2**24


@dataclass(frozen=True)
class Method:
    mode: str
    """nearest, linear or cubic."""
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False


Taps = tuple[Array, Array]
"""Positions and weights, each with a row per output."""


def taps(method: Method, size: int, new_size: int, scale: float | None = None) -> Taps:
    scale = new_size / size if scale is None else scale
    if new_size * 4 / min(scale if method.antialias else 1, 1) > _MOST_TAPS:
        raise Unsupported("so long an axis is not supported")
    # Which position is nearest is decided in float32, as the engines decide it.
    index = np.arange(new_size, dtype=np.float32 if method.mode == "nearest" else np.float64)
    centres = _centres(method.coordinates, size, index, scale).astype(float).round(9)[:, None]
    if method.mode == "nearest":
        nearest = {
            "floor": np.floor(centres),
            "ceil": np.ceil(centres),
            "simple": np.ceil(centres) if scale < 1 else np.floor(centres),  # until opset 11
            "round_prefer_floor": np.ceil(centres - 0.5),
            "round_prefer_ceil": np.floor(centres + 0.5),
        }[method.rounding]
        return nearest.clip(0, size - 1).astype(np.int64), np.ones_like(centres)
    squeeze = min(scale, 1) if method.antialias else 1
    reach = math.ceil({"linear": 1, "cubic": 2}[method.mode] / squeeze)
    positions = np.floor(centres) + np.arange(1 - reach, reach + 1)
    d, a = np.abs(positions - centres) * squeeze, method.cubic_coefficient
    if method.mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        inner, outer = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, inner, outer) * (d < 2)
    if method.exclude_outside:
        weights *= (positions >= 0) & (positions < size)
    return positions.clip(0, size - 1).astype(np.int64), weights / weights.sum(1, keepdims=True)


def _centres(coordinates: str, size: int, index: Array, scale: float) -> Array:
    new_size, exact_size = len(index), scale * size
    halfway = (index + 0.5) / scale - 0.5
    match coordinates:
        case "half_pixel":
            return halfway
        case "half_pixel_symmetric":
            return halfway + size / 2 * (1 - new_size / exact_size)
        case "pytorch_half_pixel":
            return halfway if new_size > 1 else index
        case "tf_half_pixel_for_nn":
            return halfway + 0.5
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (size - 1) / (new_size - 1) if new_size > 1 else index
    raise Unsupported(f"{coordinates} coordinates are not supported")


def same_taps(first: Taps, second: Taps) -> bool:
    return first[0].shape == second[0].shape and all(
        np.allclose(a, b, rtol=0, atol=1e-9) for a, b in zip(first, second, strict=True)
    )


def resampled(x: Tensor, axis: int, chosen: Taps) -> Tensor:
    positions, weights = chosen
    if len(positions) == x.shape[axis]:
        is_own = positions == np.arange(len(positions))[:, None]
        if not (weights * ~is_own).any():
            return x
    if positions.shape[1] == 1:
        return x.take(positions[:, 0], axis)
    if not x.type.is_float:
        raise Unsupported(f"interpolating {x.dtype} is not supported")
    spread = weights.reshape(*weights.shape, *(1,) * (x.rank - axis - 1))
    return (x.take(positions, axis) * spread).reduce("ReduceSum", [axis + 1], keepdims=False)
