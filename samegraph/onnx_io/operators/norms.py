"""Normalisations."""

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.norms import by_channel, moments, standardised
from samegraph.graph.padding import Ints

from .table import reads


def _as_images(x: Tensor) -> Tensor:
    """Reshape to the four axes that the canonical batch norm, group norm and LRN take."""
    return x if x.rank == 4 else x.reshape(*x.shape[:2], 1, -1)


def _require_one_type(*operands: Tensor) -> None:
    if len({operand.dtype for operand in operands}) > 1:
        raise Unsupported("mixed precision is not supported")


@reads("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    output_count: int,
) -> Tensor | list[Tensor]:
    if not spatial or (opset < 14 and output_count > 1):
        raise Unsupported("this form from before opset 14 is not supported")
    _require_one_type(x, scale, mean)
    if not training_mode and mean.value is not None and variance.value is not None:
        # The importer makes a training graph. `for_inference` later switches `training` off.
        settings = {"epsilon": epsilon, "momentum": momentum, "training": True}
        y = _as_images(x).apply("BatchNormalization", scale, shift, mean, variance, **settings)
        return y.reshape(*x.shape)
    # Build the other cases (`training_mode`, or statistics that are not stored) from basic
    # operators, since they compute the same in training and in inference.
    if training_mode:
        used_mean, centred, used_variance = moments(x, [0, *range(2, x.rank)])
    else:
        used_mean, used_variance = by_channel(mean, x), by_channel(variance, x)
        centred = x - used_mean
    deviation = (used_variance + epsilon).apply("Sqrt")
    y = centred / deviation * by_channel(scale, x) + by_channel(shift, x)
    pairs = (mean, used_mean), (variance, used_variance)
    return [y, *(old * momentum + new.reshape(-1) * (1 - momentum) for old, new in pairs)]


@reads("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axis = x.axis(axis)
    axes, normalised = range(axis, x.rank), x.shape[axis:]
    shift = shift or x.builder.full(normalised, 0, x.dtype)
    if scale.shape == shift.shape == normalised:
        rows = x.reshape(*x.shape[:axis], -1)
        weights = (scale.reshape(-1), shift.reshape(-1))
        y = rows.apply("LayerNormalization", *weights, epsilon=epsilon).reshape(*x.shape)
    else:
        y = standardised(x, axes, epsilon) * scale + shift
    # Add the optional outputs, the mean and the inverse deviation. Unused nodes are dropped.
    mean, _, variance = moments(x, axes)
    return [y, mean, x.builder.add("Div", 1, (variance + epsilon).apply("Sqrt"))]


@reads("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    _require_one_type(x, scale)
    mean_square = (x * x).reduce("ReduceMean", range(x.axis(axis), x.rank))
    return x / (mean_square + epsilon).apply("Sqrt") * scale


@reads("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    channels = x.shape[1]
    # Expand per-group weights to per-channel. Before opset 21, scale and shift were per group.
    weights = [
        w if w.size == channels else w.reshape(-1, 1).expand(w.size, channels // w.size).reshape(-1)
        for w in (scale, shift)
    ]
    y = _as_images(x).apply("GroupNormalization", *weights, groups=num_groups, epsilon=epsilon)
    return y.reshape(*x.shape)


@reads("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, shift, num_groups=x.shape[1], epsilon=epsilon)


@reads("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    _, centred, variance = moments(x, axes)
    return centred / (variance.apply("Sqrt") + epsilon)


@reads("LRN")
def local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise BadModel(f"its window has the size {size}")
    y = _as_images(x).apply("LRN", size=size, alpha=alpha, beta=beta, bias=bias)
    return y.reshape(*x.shape)
