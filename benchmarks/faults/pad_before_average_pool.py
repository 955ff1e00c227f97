"""A Pad is fused into an AveragePool, which then leaves the zeros out of its divisor."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,1,1,3] x) => (float[1,1,1,3] y) <int64[8] pads = {0, 0, 0, 1, 0, 0, 0, 1}> {
    padded = Pad(x, pads)
    y = AveragePool<kernel_shape = [1, 3]>(padded)
}
"""
right = [(0 + 3 + 6) / 3, (3 + 6 + 9) / 3, (6 + 9 + 0) / 3]
check(GRAPH, right, x=np.array([[[[3, 6, 9]]]], np.float32))
