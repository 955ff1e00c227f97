"""Normalisations and softmax."""

from torch import Tensor
from torch.nn import functional

from samegraph.graph.model import TensorType

from ..table import OPERATORS

OPERATORS.register("Softmax")(lambda x, axis: x.softmax(axis))
OPERATORS.register("LogSoftmax")(lambda x, axis: x.log_softmax(axis))


@OPERATORS.register("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training: bool,
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, shift, training, 1 - momentum, epsilon)


@OPERATORS.register("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float, types: list[TensorType]
) -> Tensor:
    return functional.layer_norm(x, types[1].shape, scale, shift, epsilon)


@OPERATORS.register("GroupNormalization")
def group_norm(x: Tensor, scale: Tensor, shift: Tensor, *, groups: int, epsilon: float) -> Tensor:
    return functional.group_norm(x, groups, scale, shift, epsilon)


# PyTorch leans a window of even size to the other side.
@OPERATORS.register("LRN", when=lambda x, size, **_: size % 2 and size <= x.shape[1])
def local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    return functional.local_response_norm(x, size, alpha, beta, bias)
