"""Convolutions, pools and norms."""

from typing import Any

from samegraph.errors import Unsupported
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves, same_pads, used_pads

from ..retired import LOWEST, is_even, is_image, padded_apart
from .table import OPERATORS
from .vertices import Vertex, ints, java


def _is_plain(x: TensorType, *_: Any, groups: int, **__: Any) -> bool:
    return is_image(x) and groups == 1


@OPERATORS.register("Conv", when=_is_plain)
def conv(
    x: Vertex,
    w: Vertex,
    *bias: Vertex,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    groups: int,
    filters: int,
    types: list[TensorType],
) -> Vertex:
    layer = java("layers.ConvolutionLayer$Builder")(*map(ints, (kernel, strides, halves(pads)[0])))
    layer.dilation(ints(dilations)).hasBias(bool(bias)).nIn(x.shape[1]).nOut(filters)
    layer.cudnnAllowFallback(False)
    return x.into(layer.build(), shape=types[-1].shape, W=w, **dict(zip("b", bias, strict=False)))


def _is_same(sizes: Ints, kernel: Ints, strides: Ints, pads: Ints) -> bool:
    counts = zip(sizes, kernel, strides, *halves(pads), strict=True)
    is_covered = all(
        (n + a + b - span) // step == (n - 1) // step for n, span, step, a, b in counts
    )
    return is_covered and used_pads(sizes, kernel, strides, pads) == same_pads(
        sizes, kernel, strides
    )


def _pads_otherwise(x: TensorType, **window: Any) -> bool:
    return not (is_even(x, **window) or _is_same(x.shape[2:], **window))


OPERATORS.rewrite("MaxPool", when=_pads_otherwise)(padded_apart("MaxPool", LOWEST))


def _pool(method: str, x: Vertex, types: list[TensorType], **window: Any) -> Any:
    layer = java("layers.SubsamplingLayer$Builder")(getattr(java("layers.PoolingType"), method))
    layer.kernelSize(ints(window["kernel"])).stride(ints(window["strides"]))
    if is_even(types[0], **window):
        return layer.padding(ints(halves(window["pads"])[0]))
    return layer.convolutionMode(java("ConvolutionMode").Same)


@OPERATORS.register("MaxPool", when=is_image)
def max_pool(x: Vertex, *, types: list[TensorType], **window: Any) -> Vertex:
    return x.into(_pool("MAX", x, types, **window).build(), shape=types[-1].shape)


@OPERATORS.register("AveragePool", when=lambda x, *, pads, **_: is_image(x) and not any(pads))
def average_pool(x: Vertex, *, count_pads: bool, types: list[TensorType], **window: Any) -> Vertex:
    return x.into(_pool("AVG", x, types, **window).build(), shape=types[-1].shape)


@OPERATORS.register("GlobalAveragePool")
def global_average(x: Vertex) -> Vertex:
    layer = java("layers.GlobalPoolingLayer$Builder")(java("layers.PoolingType").AVG).build()
    return x.into(layer, shape=x.shape[:2]).reshape((*x.shape[:2], 1, 1))


@OPERATORS.register("BatchNormalization")
def batch_norm(
    x: Vertex, *weights: Vertex, epsilon: float, momentum: float, training: bool
) -> Vertex:
    layer = java("layers.BatchNormalization$Builder")().eps(epsilon).decay(momentum)
    layer.useLogStd(False).cudnnAllowFallback(False).nIn(x.shape[1]).nOut(x.shape[1])
    named = dict(zip(("gamma", "beta", "mean", "var"), weights, strict=True))
    return x.into(layer.build(), shape=x.shape, **named)


@OPERATORS.register("LRN", when=lambda x, *, size, **_: size % 2 and size // 2 < x.shape[1])
def local_response(x: Vertex, *, size: int, alpha: float, beta: float, bias: float) -> Vertex:
    # Its gradient leaves out terms in alpha squared, which vanish only at the usual alphas.
    if x.net.graph.training and alpha > 1e-3 * bias:
        raise Unsupported(f"Deeplearning4j's gradient of LRN is wrong at an alpha of {alpha:g}")
    layer = java("layers.LocalResponseNormalization$Builder")(bias, float(size), alpha / size, beta)
    return x.into(layer.build())
