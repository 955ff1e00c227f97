"""With ceil_mode, an AveragePool divides by positions that lie beyond the padding."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,1,1,4] x) => (float[1,1,1,3] y) {
    y = AveragePool<
        kernel_shape = [1, 3], strides = [1, 2], pads = [0, 1, 0, 1],
        ceil_mode = 1, count_include_pad = 1
    >(x)
}
"""
# The last window covers the last value and one pad.
right = [(0 + 3 + 6) / 3, (6 + 9 + 12) / 3, (12 + 0) / 2]
# ONNX's reference evaluator divides by 3 there too, unlike PyTorch and OpenCV.
check(GRAPH, right, "opencv", x=np.array([[[[3, 6, 9, 12]]]], np.float32))
