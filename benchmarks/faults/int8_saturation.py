"""Without VNNI, pairs of uint8 by int8 products are added in 16 bits, which saturates."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (uint8[1,2] x) => (int32[1,1] y) <int8[2,1] w = {127, 127}> { y = MatMulInteger(x, w) }
"""
check(GRAPH, [2 * 255 * 127], x=np.full((1, 2), 255, np.uint8))
