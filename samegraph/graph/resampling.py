"""Resizing along one axis, as the positions that each output reads and their weights."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array

# A limit on the taps of one axis. A tap is one input position that one output element reads.
_MAX_TAPS = 2**24


@dataclass(frozen=True)
class Method:
    """How to interpolate, in the terms of ONNX's Resize."""

    mode: str
    """nearest, linear or cubic."""
    coordinates: str = "half_pixel"
    """How an output's index maps to an input position: `coordinate_transformation_mode`."""
    rounding: str = "round_prefer_floor"
    """How the nearest mode rounds that position: `nearest_mode`, or "simple" before opset 11."""
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    """Whether positions beyond the edge get no weight. Otherwise they repeat the edge's value."""


Taps = tuple[Array, Array]
"""The input positions that each output element reads, and their weights: one row per output."""


def taps(method: Method, size: int, new_size: int, scale: Fraction | None = None) -> Taps:
    """Compute the input positions and weights of each output.

    `scale` defaults to the ratio of the sizes.
    """
    scale = scale or Fraction(new_size, size)
    # Each output has up to four taps, and more when antialiasing widens the filter to shrink.
    if new_size * 4 / min(scale if method.antialias else 1, 1) > _MAX_TAPS:
        raise Unsupported("so long an axis is not supported")
    step, offset = _coordinates(method.coordinates, size, new_size, scale)
    # Compute positions as exact fractions, since floating point could move one that is at a tie.
    denominator = math.lcm(step.denominator, offset.denominator)
    index = np.arange(new_size, dtype=object)[:, None]
    numerators = index * int(step * denominator) + int(offset * denominator)
    if method.mode == "nearest":
        rounding = method.rounding
        # "simple" is how ONNX rounded before opset 11.
        if rounding == "simple":
            rounding = "ceil" if scale < 1 else "floor"
        nearest = _rounded(numerators, denominator, rounding)
        return nearest.clip(0, size - 1).astype(np.int64), np.ones((new_size, 1))
    centres = (numerators / denominator).astype(float)
    squeeze = min(float(scale), 1) if method.antialias else 1
    reach = math.ceil({"linear": 1, "cubic": 2}[method.mode] / squeeze)
    positions = np.floor(centres) + np.arange(1 - reach, reach + 1)
    d = np.abs(positions - centres) * squeeze
    if method.mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        a = method.cubic_coefficient
        inner, outer = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, inner, outer) * (d < 2)  # masks what is out of reach
    if method.exclude_outside:
        weights *= (positions >= 0) & (positions < size)
    return positions.clip(0, size - 1).astype(np.int64), weights / weights.sum(1, keepdims=True)


def _coordinates(name: str, size: int, new_size: int, scale: Fraction) -> tuple[Fraction, Fraction]:
    """The step and offset that take an output's index to its position in the input."""
    step, zero = 1 / scale, Fraction(0)
    half_pixel = (step - 1) / 2
    match name:
        case "half_pixel":
            return step, half_pixel
        case "half_pixel_symmetric":
            return step, half_pixel + (size - new_size * step) / 2
        case "pytorch_half_pixel":
            return step, half_pixel if new_size > 1 else zero
        case "tf_half_pixel_for_nn":
            return step, step / 2
        case "asymmetric":
            return step, zero
        case "align_corners":
            return Fraction(size - 1, max(new_size - 1, 1)), zero
    raise Unsupported(f"{name} coordinates are not supported")


def _rounded(numerators: Array, denominator: int, rounding: str) -> Array:
    match rounding:
        case "floor":
            return numerators // denominator
        case "ceil":
            return -(-numerators // denominator)
        case "round_prefer_floor":
            return _rounded(2 * numerators - denominator, 2 * denominator, "ceil")
        case "round_prefer_ceil":
            return _rounded(2 * numerators + denominator, 2 * denominator, "floor")
    raise Unsupported(f"the nearest mode {rounding} is not supported")


def same_taps(first: Taps, second: Taps) -> bool:
    """Whether two sets of taps are equal, up to rounding."""
    return first[0].shape == second[0].shape and all(
        np.allclose(a, b, rtol=0, atol=1e-9) for a, b in zip(first, second, strict=True)
    )


def resampled(x: Tensor, axis: int, chosen: Taps) -> Tensor:
    """Resize one axis by gathering the taps and summing them with their weights."""
    positions, weights = chosen
    # Add no nodes if every output reads only the input at its own position.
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
