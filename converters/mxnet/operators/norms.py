"""Normalisations and softmax."""

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.graph.model import TensorType

from ..table import OPERATORS

OPERATORS.register("Softmax")(sym.softmax)
OPERATORS.register("LogSoftmax")(sym.log_softmax)


@OPERATORS.register("BatchNormalization")
def batch_norm(
    *operands: Symbol,
    epsilon: float,
    momentum: float,
    training: bool,
    types: list[TensorType],
    layout: str | None = None,
) -> Symbol:
    if types[0].dtype == "float64":  # the kernel would round it to float32, so the runner averages
        momentum = 0
    # The mode is left to `forward`, because `use_global_stats` would turn cuDNN off.
    axis = 3 if layout == "NHWC" else 1
    return sym.BatchNorm(*operands, eps=epsilon, momentum=momentum, fix_gamma=False, axis=axis)


@OPERATORS.register("LayerNormalization")
def layer_norm(x: Symbol, scale: Symbol, shift: Symbol, *, epsilon: float) -> Symbol:
    return sym.LayerNorm(x, scale, shift, eps=epsilon)


@OPERATORS.register("GroupNormalization")
def group_norm(x: Symbol, scale: Symbol, shift: Symbol, *, groups: int, epsilon: float) -> Symbol:
    # The kernel's own scale and shift are by group, and ours are by channel.
    y = sym.GroupNorm(x, sym.ones(groups), sym.zeros(groups), num_groups=groups, eps=epsilon)
    scale, shift = (sym.reshape(weight, (1, -1, 1, 1)) for weight in (scale, shift))
    return sym.broadcast_add(sym.broadcast_mul(y, scale), shift)


@OPERATORS.register("LRN", when=lambda x, size, **_: size % 2)
def local_response(x: Symbol, *, size: int, alpha: float, beta: float, bias: float) -> Symbol:
    return sym.LRN(x, nsize=size, alpha=alpha, beta=beta, knorm=bias)
