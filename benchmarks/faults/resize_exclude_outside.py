"""A cubic Resize ignores exclude_outside."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,1,1,5] x) => (float[1,1,1,2] y) <int64[4] sizes = {1, 1, 1, 2}> {
    y = Resize<mode = "cubic", exclude_outside = 1>(x, , , sizes)
}
"""
# The cubic kernel at distances of 0.75, 0.25 and 1.25. The fourth pixel lies outside.
weights = np.array([67, 225, -27]) / (67 + 225 - 27)
right = [weights @ [1, 2, 4], weights @ [16, 8, 4]]
check(GRAPH, right, x=np.array([[[[1, 2, 4, 8, 16]]]], np.float32))
