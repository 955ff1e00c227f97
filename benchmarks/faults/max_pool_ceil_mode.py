"""With ceil_mode, a MaxPool keeps a window that starts in the padding."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,1,1,5] x) => (float[1,1,1,3] y) {
    y = MaxPool<kernel_shape = [1, 2], strides = [1, 2], pads = [0, 1, 0, 1], ceil_mode = 1>(x)
}
"""
right = [1, max(2, 3), max(4, 5)]
check(GRAPH, right, x=np.array([[[[1, 2, 3, 4, 5]]]], np.float32))
