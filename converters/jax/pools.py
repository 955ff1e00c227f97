"""Pooling and resizing."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samegraph.graph.decompositions.spatial import RESIZE_METHODS, window_counts
from samegraph.graph.padding import Ints
from samegraph.graph.resampling import taps

from .table import OPERATORS
from .windows import Images, Window, total, unfused, widened


def _reduced(window: Window, x: Array, first: float, combine: Callable[..., Array]) -> Array:
    whole = window.images.for_all_axes
    geometry = whole(window.kernel, 1), whole(window.strides, 1), whole(window.widths, (0, 0))
    return lax.reduce_window(x, np.array(first, x.dtype), combine, *geometry)


@OPERATORS.register("MaxPool")
def max_pool(x: Array, *, kernel: Ints, **settings: Any) -> Array:
    window = Window(kernel=kernel, dilations=(1,) * len(kernel), **settings)
    if window.is_sliced:
        return _largest(window, x.shape, x)
    return _reduced(window, x, -math.inf, lax.max)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _largest(window: Window, shape: Ints, x: Array) -> Array:
    return unfused(lambda x: reduce(lax.max, window.slices(x, -math.inf)), x)


def _largest_and_offset(window: Window, shape: Ints, x: Array) -> tuple[Array, Array]:
    """Return each window's maximum and its kernel offset. At a tie the first gets the gradient."""

    def first_offset(x: Array, y: Array) -> Array:
        found = np.int8(0)
        for offset, part in reversed(list(enumerate(window.slices(x, -math.inf)))):
            found = jnp.where(part == y, np.int8(offset), found)
        return found

    y = _largest(window, shape, x)
    return y, unfused(first_offset, x, y)


def _largest_gradient(window: Window, shape: Ints, offsets: Array, dy: Array) -> tuple[Array]:
    def routed(offsets: Array, dy: Array) -> Array:
        zeros = jnp.zeros_like(dy)
        count = math.prod(window.kernel)
        parts = [lax.select(offsets == np.int8(offset), dy, zeros) for offset in range(count)]
        return window.put_back(parts, shape)

    return (unfused(routed, offsets, dy),)


_largest.defvjp(_largest_and_offset, _largest_gradient)


@OPERATORS.register("AveragePool")
def average_pool(x: Array, *, kernel: Ints, count_pads: bool, **settings: Any) -> Array:
    window = Window(kernel=kernel, dilations=(1,) * len(kernel), **settings)
    images = window.images
    sizes = window.images.sizes(x.shape)
    if sizes == tuple(kernel) and not any(window.pads):
        return global_average_pool(x, images=images)
    if window.is_sliced:
        sums = unfused(lambda x: total(window.slices(widened(x))), x)
    else:
        sums = _reduced(window, widened(x), 0, lax.add)
    counts = np.array(math.prod(kernel))
    if any(window.pads) and not count_pads:
        counted = list(map(np.pad, map(np.ones, sizes), window.widths))
        counts = window_counts(counted, kernel, window.strides, window.dilations)
        counts = counts.reshape(images.for_all_axes(counts.shape[2:], 1))
    return (sums * (1 / counts).astype(sums.dtype)).astype(x.dtype)


@OPERATORS.register("GlobalAveragePool")
def global_average_pool(x: Array, *, images: Images) -> Array:
    return jnp.mean(x, images.space_axes(x.ndim), keepdims=True)


@OPERATORS.register("Resize")
def resize(x: Array, *, images: Images, sizes: Ints, method: str) -> Array:
    """Interpolation is a product along each axis, as in `jax.image`, which cannot align corners."""
    for axis, size in zip(images.space_axes(x.ndim), sizes, strict=True):
        if method == "nearest":
            x = jnp.repeat(x, size // x.shape[axis], axis)
        elif size != x.shape[axis]:
            positions, weights = taps(RESIZE_METHODS[method], x.shape[axis], size)
            matrix = np.zeros((x.shape[axis], size), x.dtype)
            np.add.at(matrix, (positions, np.arange(size)[:, None]), weights)
            x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0), precision="highest"), -1, axis)
    return x
