"""Integers are compared as float32, which cannot tell 2**24 from 2**24 + 1."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (int32[2] a, int32[2] b) => (bool[2] y) { y = Less(a, b) }
"""
a = np.array([2**24, 1], np.int32)
check(GRAPH, [True, True], a=a, b=a + 1)
