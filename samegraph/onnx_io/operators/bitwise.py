"""Operators on the bits of integers, which are in two's complement."""

import numpy as np

from samegraph.graph.builder import Tensor

from .table import reads

reads("BitwiseAnd")(lambda a, b: a.apply("BitwiseAnd", b))
reads("BitwiseOr")(lambda a, b: a - a.apply("BitwiseAnd", b) + b)


@reads("BitwiseXor")
def exclusive_or(a: Tensor, b: Tensor) -> Tensor:
    both = a.apply("BitwiseAnd", b)
    return (a - both) + (b - both)


@reads("BitwiseNot")
def inverted(x: Tensor) -> Tensor:
    return x.builder.add("Sub", np.array(-1).astype(x.dtype), x)


def in_reverse_order(x: Tensor) -> Tensor:
    """Map larger values to smaller ones. Negating would fail for some integers, such as zero."""
    return -x if x.type.is_float else inverted(x)


@reads("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    bits = np.iinfo(x.dtype).bits
    # A signed number has only its sign left after one shift fewer.
    longest = bits - 2 if direction == "RIGHT" and x.dtype.startswith("int") else bits - 1
    limited = count.apply("Max", 0).apply("Min", longest)
    powers = (2 ** np.arange(bits, dtype=np.uint64)).astype(x.dtype)
    factor = x.builder.constant(powers).take(limited.cast("int64"), 0)
    is_in_range = limited.apply("Equal", count)
    if direction == "LEFT":
        return is_in_range.where(x * factor, 0)
    # Division rounds towards zero and a shift rounds down, so invert a negative number around it.
    is_negative = x.apply("Less", 0)
    shifted = is_in_range.where(is_negative.where(inverted(x), x) / factor, 0)
    return is_negative.where(inverted(shifted), shifted)
