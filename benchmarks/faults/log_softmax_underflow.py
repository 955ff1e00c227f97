"""LogSoftmax is the logarithm of a softmax, which underflows for a very low logit."""

import numpy as np

from .onnx_engines import check

GRAPH = """
g (float[1,2] x) => (float[1,2] y) { y = LogSoftmax(x) }
"""
# The logarithm of the sum, 1 + exp(-200), is 0 to 86 digits.
check(GRAPH, [0, -200], x=np.array([[0, -200]], np.float32))
