"""Resize, and Upsample before it."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from samegraph.errors import BadModel
from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.spatial import RESIZE_METHODS
from samegraph.graph.padding import Ints
from samegraph.graph.resampling import Method, resampled, same_taps, taps
from samegraph.graph.shapes import check_size

from .table import reads

_LARGEST_DENOMINATOR = 4096


@reads("Upsample")
def upsample(
    x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    factors = scales if given is None else given.static().tolist()
    method = Method(mode.replace("bilinear", "linear"), "asymmetric", "simple")
    return _resized(x, method, _by_scale(x, range(x.rank), factors))


@reads("Resize")
def resize(
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    # Opset 10's Resize works like Upsample, and its second input holds the scales.
    if opset < 11:
        return upsample(x, region, mode=mode)
    flags = {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
    method = Method(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, **flags)
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    if scales is not None and scales.size:
        return _resized(x, method, _by_scale(x, chosen, scales.static().tolist()))
    if sizes is None:
        raise BadModel("it has neither scales nor sizes")
    pairs = zip(chosen, sizes.ints(), strict=True)
    wanted = {axis: (size, Fraction(size, x.shape[axis])) for axis, size in pairs}
    if keep_aspect_ratio_policy != "stretch":
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = pick(ratio for _, ratio in wanted.values())
        wanted = {axis: (math.floor(scale * x.shape[axis] + 0.5), scale) for axis in chosen}
    return _resized(x, method, wanted)


def _by_scale(x: Tensor, axes: Ints, scales: Sequence[float]) -> dict[int, tuple[int, Fraction]]:
    """Map each axis to its new size and its scale."""
    pairs = zip(axes, scales, strict=True)
    return {
        axis: (int(np.float32(x.shape[axis]) * np.float32(scale)), _as_fraction(scale))
        for axis, scale in pairs
    }


def _as_fraction(scale: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 1/3 or 3/5, if there is one."""
    simple = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _resized(x: Tensor, method: Method, wanted: dict[int, tuple[int, Fraction]]) -> Tensor:
    """Resize `x`, given the new size and the scale of each axis that may change."""
    changed = {axis: each for axis, each in wanted.items() if each[1] != 1}
    shape = [changed.get(axis, (size,))[0] for axis, size in enumerate(x.shape)]
    check_size("its result", shape)
    if not all(shape):
        raise BadModel("it resizes an axis to nothing")
    along = {axis: taps(method, x.shape[axis], *each) for axis, each in changed.items()}
    if x.rank == 4 and x.type.is_float and along and set(along) <= {2, 3}:
        # Use the Resize operator if one of its methods gives the same result. For nearest, also
        # require an integer factor, since frameworks otherwise round positions differently.
        is_multiple = all(shape[axis] % x.shape[axis] == 0 for axis in along)
        for name, common in RESIZE_METHODS.items():
            if (is_multiple or name != "nearest") and all(
                same_taps(own, taps(common, x.shape[axis], shape[axis]))
                for axis, own in along.items()
            ):
                return x.apply("Resize", sizes=tuple(shape[2:]), method=name)
    for axis, own in along.items():
        x = resampled(x, axis, own)
    return x
