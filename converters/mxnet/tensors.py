"""Arithmetic and changes of shape."""

from mxnet import sym
from mxnet.symbol import Symbol

from .table import OPERATORS

OPERATORS.register("Add")(sym.elemwise_add)
OPERATORS.register("Mul")(sym.elemwise_mul)
OPERATORS.register("ReduceSum")(sym.sum)
OPERATORS.register("Reshape")(sym.reshape)


@OPERATORS.register("Concat")
def concat(*parts: Symbol, axis: int) -> Symbol:
    return sym.concat(*parts, dim=axis)
