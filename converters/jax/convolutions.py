"""Convolutions: XLA's own, and on the CPU the forms that it runs faster."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves, spans

from .broadcasting import add
from .dense import matmul
from .table import OPERATORS
from .windows import Images, Window, total, unfused, widened


def _axis_names(images: Images, rank: int, filter_axes: str) -> tuple[str, str, str]:
    """Return XLA's dimension numbers. `filter_axes` names the canonical filters' first two axes."""
    space = "DHW"[2 - rank :]
    if images.is_last:
        return f"N{space}C", space + filter_axes[::-1], f"N{space}C"
    return f"NC{space}", filter_axes + space, f"NC{space}"


def _biased(y: Array, b: Array | None, images: Images) -> Array:
    return y if b is None else add(y, images.by_channel(b, y.ndim))


@OPERATORS.register("Conv")
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    groups: int,
    filters: int,
    types: list[TensorType],
    **settings: Any,
) -> Array:
    window = Window(**settings)
    images = window.images
    axis = window.images.channel_axis
    if window.is_sliced and 1 < groups == x.shape[axis]:
        x = jnp.repeat(x, filters // groups, axis) if filters > groups else x
        y = _depthwise(window, x, _as_matrix(w, images))
    elif window.is_sliced and groups == 1 and _is_faster_as_product(window, types[-1], filters):
        patches = jnp.concatenate([jnp.moveaxis(each, axis, -1) for each in window.slices(x)], -1)
        y = jnp.moveaxis(matmul(patches, _as_matrix(w, images)), -1, axis)
    else:
        y = lax.conv_general_dilated(
            x,
            w,
            window.strides,
            window.widths,
            rhs_dilation=window.dilations,
            dimension_numbers=_axis_names(images, x.ndim, "OI"),
            feature_group_count=groups,
        )
    return _biased(y, b, images)


def _is_faster_as_product(window: Window, result: TensorType, filters: int) -> bool:
    """Whether a matrix product wins: with few or no patches to copy, or where XLA only loops."""
    is_pointwise = math.prod(window.kernel) == 1
    positions = result.size // filters
    return is_pointwise or positions <= filters or result.dtype == "float64"


def _as_matrix(w: Array, images: Images) -> Array:
    """Reshape filters to one column each, ordered by kernel offset and then by channel."""
    w = w if images.is_last else w.transpose(*range(2, w.ndim), 1, 0)
    return w.reshape(-1, w.shape[-1])


def _weighted(parts: list[Array], w: Array, images: Images) -> list[Array]:
    return [
        widened(part) * images.by_channel(widened(w[offset]), part.ndim)
        for offset, part in enumerate(parts)
    ]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _depthwise(window: Window, x: Array, w: Array) -> Array:
    def convolve(x: Array, w: Array) -> Array:
        return total(_weighted(window.slices(x), w, window.images)).astype(x.dtype)

    return unfused(convolve, x, w)


def _depthwise_gradients(window: Window, kept: tuple[Array, Array], dy: Array) -> Any:
    def gradients(x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
        dx = window.put_back(_weighted([dy] * len(w), w, window.images), x.shape)
        # Over the batch first and for all offsets at once: the one form that XLA runs in one pass.
        products = [widened(part) * widened(dy) for part in window.slices(x)]
        zeros = [np.zeros((), each.dtype) for each in products]
        sums = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), (0,))
        dw = jnp.stack(sums).sum(window.images.space_axes(x.ndim))
        return dx.astype(x.dtype), dw.astype(w.dtype)

    return unfused(gradients, *kept, dy)


_depthwise.defvjp(lambda window, x, w: (_depthwise(window, x, w), (x, w)), _depthwise_gradients)


@OPERATORS.register("ConvTranspose", when=lambda *_, groups, **__: groups == 1)
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    images: Images,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    **_: Any,
) -> Array:
    axes = zip(spans(kernel, dilations), output_padding, *halves(pads), strict=True)
    y = lax.conv_general_dilated(
        x,
        jnp.flip(w, tuple(range(len(kernel)) if images.is_last else range(2, w.ndim))),
        (1,) * len(kernel),
        [(span - 1 - start, span - 1 + more - end) for span, more, start, end in axes],
        lhs_dilation=strides,
        rhs_dilation=dilations,
        dimension_numbers=_axis_names(images, x.ndim, "IO"),
    )
    return _biased(y, b, images)
