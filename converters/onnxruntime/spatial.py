"""Convolution, pooling and resizing."""

from typing import Any

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.spatial import RESIZE_METHODS
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints

from .table import INFERENCE, TRAINING, Call, in_both, unchanged

in_both("GlobalAveragePool")(unchanged("GlobalAveragePool"))


@INFERENCE.register("Conv")
# With groups in three axes, the gradient kernel clears memory past the end of its result.
@TRAINING.register("Conv", when=lambda *_, kernel, groups, **__: groups == 1 or len(kernel) == 2)
def conv(*operands: str, kernel: Ints, groups: int, filters: int, **window: Ints) -> Call:
    return Call("Conv", operands, {"kernel_shape": kernel, "group": groups, **window})


@INFERENCE.register("ConvTranspose")
def conv_transpose(*operands: str, kernel: Ints, groups: int, filters: int, **window: Ints) -> Call:
    return Call("ConvTranspose", operands, {"kernel_shape": kernel, "group": groups, **window})


def _pads_fit(x: TensorType, *, kernel: Ints, pads: Ints, **_: Any) -> bool:
    return all(pad < size for pad, size in zip(pads, (*kernel, *kernel), strict=True))


@in_both("MaxPool", when=_pads_fit)
def max_pool(x: str, *, kernel: Ints, **window: Ints) -> Call:
    return Call("MaxPool", (x,), {"kernel_shape": kernel, **window})


@INFERENCE.register("AveragePool", when=_pads_fit)
@TRAINING.register("AveragePool", when=lambda x, pads, **_: not any(pads))
def average_pool(x: str, *, kernel: Ints, count_pads: bool, **window: Ints) -> Call:
    attributes = {"kernel_shape": kernel, "count_include_pad": int(count_pads), **window}
    return Call("AveragePool", (x,), attributes)


@TRAINING.rewrite("AveragePool", when=lambda x, pads, **_: len(x.shape) == 5 and not any(pads))
def average_volumes(x: Tensor, *, kernel: Ints, strides: Ints, **_: Any) -> Tensor:
    """Over each plane and then over the depth, since the gradient in three axes is wrong."""
    batch, channels, depth, *plane = x.shape
    planes = _average_images(x.reshape(batch, -1, *plane), kernel[1:], strides[1:])
    columns = planes.reshape(batch, channels, depth, -1)
    means = _average_images(columns, (kernel[0], 1), (strides[0], 1))
    return means.reshape(*means.shape[:3], *planes.shape[2:])


def _average_images(x: Tensor, kernel: Ints, strides: Ints) -> Tensor:
    return x.apply("AveragePool", kernel=kernel, strides=strides, pads=(0,) * 4, count_pads=True)


@INFERENCE.register("Resize")
def resize(x: str, *, sizes: Ints, method: str, types: list[TensorType]) -> Call:
    chosen = RESIZE_METHODS[method]
    attributes = {
        "mode": chosen.mode,
        "coordinate_transformation_mode": chosen.coordinates,
        "nearest_mode": chosen.rounding,
    }
    return Call("Resize", (x, None, None, np.array(types[-1].shape, np.int64)), attributes)
