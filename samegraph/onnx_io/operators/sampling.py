"""Operators that sample images at computed coordinates."""

import operator
from functools import reduce

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions import sampling
from samegraph.graph.decompositions.sampling import Tap
from samegraph.graph.shapes import check_size

from .table import reads


@reads("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")  # before opset 20, the modes were bilinear and bicubic
    if mode not in ("linear", "nearest", "cubic"):
        raise BadModel(f"there is no mode {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise BadModel(f"there is no padding mode {padding_mode!r}")
    if not x.type.is_float or x.rank > 5:
        raise Unsupported("only floats with up to three spatial axes are supported")
    grid = grid.cast(x.dtype)
    if (x.rank, mode, padding_mode) == (4, "linear", "zeros"):
        return x.apply("GridSample", grid, align_corners=bool(align_corners))
    settings = {"mode": mode, "padding": padding_mode}
    return sampling.grid_sample(x, grid, align_corners=bool(align_corners), **settings)


@reads("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *sizes = size.ints()
    check_size("its result", sizes)
    theta.builder.spend(int(np.prod(sizes)) * theta.shape[2])
    axes = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in sizes]
    coordinates = np.meshgrid(*axes, indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(sizes)], -1).reshape(-1, len(sizes) + 1)
    grid = theta.builder.add("MatMul", points, theta.transpose(0, 2, 1))
    return grid.reshape(batch, *sizes, len(sizes))


@reads("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
) -> Tensor:
    count, channels, samples = boxes.shape[0], x.shape[1], sampling_ratio
    if not count:
        return x.builder.full((0, channels, output_height, output_width), 0, x.dtype)
    if samples < 1:
        raise Unsupported("without a sampling_ratio, its number of samples depends on the data")
    usual = "half_pixel" if opset >= 16 else "output_half_pixel"
    is_half_pixel = (coordinate_transformation_mode or usual) == "half_pixel"
    corners = boxes * spatial_scale - (0.5 if is_half_pixel else 0)
    taps = []
    # A box is (left, top, right, bottom). Samples have the axes (box, row, column).
    for axis, first, bins in ((2, 1, output_height), (3, 0, output_width)):
        start = corners.part(1, first, first + 1)
        length = corners.part(1, first + 2, first + 3) - start
        length = length if is_half_pixel else length.apply("Max", 1)
        x.builder.spend(bins * samples)
        position = start + length * ((np.arange(bins * samples) + 0.5) / (bins * samples))
        taps.append(_box_taps(position.unsqueeze(4 - axis), x.shape[axis]))
    terms = sampling.weighted_pixels(x, images.cast("int64").reshape(count, 1, 1), taps)
    # ONNX's `max` is that of the weighted pixels, not of the interpolated values.
    values = reduce(operator.add if mode == "avg" else lambda a, b: a.apply("Max", b), terms)
    in_bins = values.reshape(count * output_height, samples, output_width, samples, channels)
    pooled = in_bins.reduce("ReduceMean" if mode == "avg" else "ReduceMax", [1, 3], keepdims=False)
    return pooled.reshape(count, output_height, output_width, channels).move_axis(3, 1)


def _box_taps(position: Tensor, size: int) -> list[Tap]:
    """Linear taps, which have no weight for a sample that is over a pixel outside the image."""
    is_near = sampling.clamped(position, -1, size).apply("Equal", position)
    taps = sampling.interpolation_taps(sampling.clamped(position, 0, size - 1), "linear")
    return [(pixel.apply("Min", size - 1), is_near.where(weight, 0)) for pixel, weight in taps]
