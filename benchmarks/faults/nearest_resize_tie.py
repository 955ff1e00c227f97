"""A nearest Resize rounds a position that lies exactly between two pixels the wrong way."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,1,1,20] x) => (float[1,1,1,6] y) <int64[4] sizes = {1, 1, 1, 6}> {
    y = Resize<nearest_mode = "round_prefer_ceil">(x, , , sizes)
}
"""
# Column i comes from (i + 1/2) * 20/6 - 1/2, which is 4.5 for column 1 and 14.5 for column 4.
right = [(2 * i + 1) * 20 // 12 for i in range(6)]
check(GRAPH, right, x=np.arange(20, dtype=np.float32).reshape(1, 1, 1, 20))
