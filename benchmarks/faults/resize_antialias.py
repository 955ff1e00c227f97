"""A Resize ignores antialias."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,1,1,5] x) => (float[1,1,1,2] y) <int64[4] sizes = {1, 1, 1, 2}> {
    y = Resize<mode = "linear", antialias = 1>(x, , , sizes)
}
"""
# Triangular filters, 2.5 pixels to each side of 0.75 and 3.25, on pixels with repeated edges.
weights = np.array([0.3, 0.7, 0.9, 0.5, 0.1]) / 2.5
right = [weights @ [1, 1, 2, 4, 8], weights[::-1] @ [2, 4, 8, 16, 16]]
check(GRAPH, right, x=np.array([[[[1, 2, 4, 8, 16]]]], np.float32))
