"""After another node, a PRelu applies slopes of one axis to the channels, not to the last axis."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,2,2] x) => (float[1,2,2] y) <float[2] slopes = {0.5, 0.25}> {
    negated = Neg(x)
    y = PRelu(negated, slopes)
}
"""
right = [[-8 * 0.5, -8 * 0.25], [-8 * 0.5, -8 * 0.25]]
check(GRAPH, right, x=np.full((1, 2, 2), 8, np.float32))
