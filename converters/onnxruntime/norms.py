"""Normalisations and softmax."""

from typing import Any

from .table import INFERENCE, TRAINING, Call, in_both, unchanged

in_both("Softmax")(unchanged("Softmax"))
in_both("LogSoftmax")(unchanged("LogSoftmax"))
INFERENCE.register("LayerNormalization")(unchanged("LayerNormalization"))


@in_both("BatchNormalization")
def batch_norm(*operands: str, training: bool, **attributes: Any) -> Call:
    # Always in inference form: the gradient builder switches it to batch statistics.
    return Call("BatchNormalization", operands, attributes)


@TRAINING.register("LayerNormalization")
def layer_norm(*operands: str, epsilon: float) -> Call:
    return Call("LayerNormalization", operands, {"axis": -1, "epsilon": epsilon}, saved_outputs=2)


@INFERENCE.register("GroupNormalization")
def group_norm(*operands: str, groups: int, epsilon: float) -> Call:
    return Call("GroupNormalization", operands, {"num_groups": groups, "epsilon": epsilon})


def _has_lrn_kernel(x: object, *, size: int, alpha: float, beta: float, bias: float) -> bool:
    return size % 2 == 1 and alpha > 0 and beta > 0


INFERENCE.register("LRN", when=_has_lrn_kernel)(unchanged("LRN"))
