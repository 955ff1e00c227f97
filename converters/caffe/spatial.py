"""Convolutions, pools and norms."""

from typing import Any

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves
from samegraph.graph.shapes import Shape

from ..retired import LOWEST, is_even, is_image, padded_apart
from .net import Blob
from .table import OPERATORS
from .tensors import cropped


def _filtered(
    kind: str,
    x: Blob,
    *weights: Blob,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    groups: int,
    filters: int,
    types: list[TensorType],
) -> Blob:
    window = {
        "kernel_size": kernel,
        "stride": strides,
        "pad": halves(pads)[0],
        "dilation": dilations,
    }
    sizes = {"num_output": filters, "group": groups, "bias_term": len(weights) > 1}
    return x.layer(kind, shape=types[-1].shape, weights=weights, convolution_param=window | sizes)


@OPERATORS.register("Conv")
def conv(*operands: Blob, types: list[TensorType], **settings: Any) -> Blob:
    return _filtered("Convolution", *operands, types=types, **settings)


@OPERATORS.register("ConvTranspose", when=lambda *_, output_padding, **__: not any(output_padding))
def conv_transpose(
    *operands: Blob, types: list[TensorType], output_padding: Ints, **rest: Any
) -> Blob:
    return _filtered("Deconvolution", *operands, types=types, **rest)


def _rounded_up(sizes: Ints, kernel: Ints, strides: Ints, starts: Ints) -> tuple[int, ...]:
    """How many windows Caffe makes. It drops one that begins in the padding only if it pads."""
    counts = []
    for size, span, stride, pad in zip(sizes, kernel, strides, starts, strict=True):
        last = -(-(size + 2 * pad - span) // stride)
        is_dropped = any(starts) and last * stride >= size + pad
        counts.append(last if is_dropped else last + 1)
    return tuple(counts)


def _has_every_window(x: TensorType, *, kernel: Ints, strides: Ints, pads: Ints) -> bool:
    starts, ends = halves(pads)
    sizes = x.shape[2:]
    axes = zip(sizes, kernel, strides, starts, ends, strict=True)
    made = _rounded_up(sizes, kernel, strides, starts)
    return all(
        start < span <= size + 2 * start and (size + start + end - span) // stride < count
        for (size, span, stride, start, end), count in zip(axes, made, strict=True)
    )


def _pool(method: bytes, x: Blob, kernel: Ints, strides: Ints, pads: Ints, shape: Shape) -> Blob:
    """Pool, and crop the surplus windows, since Caffe always rounds their number up."""
    starts = halves(pads)[0]
    if not any(starts):  # a window beyond the edge would have its gradient written out of bounds
        axes = zip(x.shape[2:], kernel, strides, shape[2:], strict=True)
        used = [
            size if span >= step else min(size, (n - 1) * step + span)
            for size, span, step, n in axes
        ]
        x = cropped(x, (*shape[:2], *used))
    window: dict[str, Any] = {"pool": method}
    for name, values in (("kernel", kernel), ("stride", strides), ("pad", starts)):
        window |= {f"{name}_h": values[0], f"{name}_w": values[1]}
    made = (*shape[:2], *_rounded_up(x.shape[2:], kernel, strides, starts))
    return cropped(x.layer("Pooling", shape=made, pooling_param=window), shape)


def _needs_padding(x: TensorType, **window: Any) -> bool:
    return is_image(x) and not _has_every_window(x, **window)


OPERATORS.rewrite("MaxPool", when=_needs_padding)(padded_apart("MaxPool", LOWEST))


@OPERATORS.register("MaxPool", when=is_image)
def max_pool(x: Blob, *, kernel: Ints, strides: Ints, pads: Ints, types: list[TensorType]) -> Blob:
    return _pool(b"MAX", x, kernel, strides, pads, types[-1].shape)


def _averages_alike(x: TensorType, *, count_pads: bool, **window: Any) -> bool:
    is_counted = count_pads or not any(window["pads"])
    return is_image(x) and is_counted and is_even(x, **window) and _has_every_window(x, **window)


@OPERATORS.register("AveragePool", when=_averages_alike)
def average_pool(
    x: Blob, *, kernel: Ints, strides: Ints, pads: Ints, count_pads: bool, types: list[TensorType]
) -> Blob:
    return _pool(b"AVE", x, kernel, strides, pads, types[-1].shape)


@OPERATORS.register("GlobalAveragePool")
def global_average(x: Blob) -> Blob:
    # Pooling would add up one entry after another, which is slower and rounds more.
    means = x.layer(
        "Reduction", shape=x.shape[:2], reduction_param={"operation": b"MEAN", "axis": 2}
    )
    return means.reshape((*x.shape[:2], 1, 1))


def _averages_statistics(*_: TensorType, momentum: float, training: bool, **__: Any) -> bool:
    return momentum < 1 or not training


@OPERATORS.register("BatchNormalization", when=_averages_statistics)
def batch_norm(
    x: Blob,
    scale: Blob,
    shift: Blob,
    *statistics: Blob,
    epsilon: float,
    momentum: float,
    training: bool,
) -> Blob:
    settings = {
        "eps": epsilon,
        "moving_average_fraction": momentum,
        "use_global_stats": not training,
    }
    y = x.layer(
        "BatchNorm", weights=statistics, in_place=x.net.may_overwrite, batch_norm_param=settings
    )
    return y.layer("Scale", weights=(scale, shift), in_place=True, scale_param={"bias_term": True})


@OPERATORS.register("LRN", when=lambda _, *, size, **__: size % 2)
def local_response(x: Blob, *, size: int, alpha: float, beta: float, bias: float) -> Blob:
    return x.layer("LRN", lrn_param={"local_size": size, "alpha": alpha, "beta": beta, "k": bias})
