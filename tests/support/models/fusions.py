"""Chains of nodes that frameworks fuse or move to another layout, which no single node shows."""

import numpy as np
from onnx import TensorProto

from tests.support.models.random_nodes import Sheet


def _number(s, value):
    return s.stored(value, np.float32)


def _images(s):
    x = s.inner("Transpose", s.input(2, 6, 7, 3), perm=[0, 3, 1, 2])
    x = s.inner("Sub", x, s.weight(3, 1, 1))
    x = s.inner("HardSwish", s.inner("Conv", x, s.weight(8, 3, 3, 3), s.weight(8), pads=[1] * 4))
    filters = s.weight(8, 1, 3, 3)
    y = s.inner("Conv", x, filters, s.weight(8), pads=[1] * 4, group=8)
    means = s.inner("ReduceMean", y, s.stored([2, 3]), keepdims=0)
    gate = s.inner("Sigmoid", s.inner("Gemm", means, s.weight(8, 8), transB=1))
    y = s.inner("Mul", y, s.inner("Reshape", gate, s.stored([2, 8, 1, 1])))
    y = s.inner("Add", s.inner("Mul", y, s.weight(7)), s.weight(6, 7))
    z = s.inner("Transpose", y, perm=[0, 2, 3, 1])
    z = s.inner("LayerNormalization", z, s.weight(8, mean=1), s.weight(8))
    z = s.inner("Gelu", s.inner("Add", s.inner("MatMul", z, s.weight(8, 8)), s.weight(8)))
    y = s.inner("Add", s.inner("Transpose", z, perm=[0, 3, 1, 2]), x)
    y = s.inner("Pad", y, s.stored([0, 0, 1, 0, 0, 0, 2, 1]), mode="reflect")
    y = s.inner("Conv", y, filters, group=8, pads=[2] * 4, dilations=[2, 2])
    y = s.inner("GroupNormalization", y, s.weight(8, mean=1), s.weight(8), num_groups=2)
    y = s.inner("ConvTranspose", y, s.weight(8, 4, 3, 3), s.weight(4), strides=[2, 2])
    y = s.inner("Resize", y, "", _number(s, [1, 1, 2, 2]), mode="linear")
    s.add("Softmax", y, axis=1)
    s.add("ReduceSum", y, s.stored([0, 2]), keepdims=0)
    s.input(2, 3)  # which nothing reads


def _attention(s):
    x = s.inner("Gather", s.weight(11, 8), s.input(2, 5, kind=TensorProto.INT64))

    def heads(*perm):
        y = s.inner("Add", s.inner("MatMul", x, s.weight(8, 8)), s.weight(8))
        return s.inner("Transpose", s.inner("Reshape", y, s.stored([2, 5, 2, 4])), perm=perm)

    for hidden in (-3.4e38, -np.inf):
        scores = s.inner(
            "Mul", s.inner("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), _number(s, 0.5)
        )
        scores = s.inner("Add", scores, _number(s, np.triu(np.full((1, 1, 5, 5), hidden), 1)))
        y = s.inner("MatMul", s.inner("Softmax", scores), heads(0, 2, 1, 3))
        y = s.inner("Reshape", s.inner("Transpose", y, perm=[0, 2, 1, 3]), s.stored([2, 5, 8]))
        x = s.inner("LayerNormalization", s.inner("Add", x, y), s.weight(8, mean=1), s.weight(8))
    s.add("Tanh", x)


def _what_grappler_gets_wrong(s):
    s.add("Add", s.inner("MatMul", s.input(3, 6), s.weight(6, 4)), s.weight(1, 1, 4))
    s.add("Gemm", s.input(6, 3), s.weight(6, 4), s.weight(1, 4), transA=1)
    product = s.inner("Mul", s.inner("MatMul", s.input(2, 3, 4), s.input(2, 4, 5)), _number(s, 0.5))
    s.add("Add", product, s.input(2, 2, 3, 5))
    padded = s.inner("Pad", s.input(2, 3, 5, 5), s.stored([0, 1, 1, 1, 0, 0, 1, 1]))
    s.add("Conv", padded, s.weight(4, 4, 3, 3), s.weight(4))
    s.add("ConvTranspose", s.input(2, 3, 4, 4, 4), s.weight(3, 4, 2, 2, 2), dilations=[2, 1, 2])
    s.add("Softmax", s.input(2, 1, 2, 3, 2, 2), axis=2)


def fusions():
    sheet = Sheet(0)
    for chain in (_images, _attention, _what_grappler_gets_wrong):
        chain(sheet)
    return sheet
