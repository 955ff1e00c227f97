"""Caffe's cross-entropy stops at 87.3, the logarithm of the smallest normal float32."""

import importlib
import sys
import tempfile
from importlib import util

import numpy as np

from .verdict import conclude

NET = """
layer {
    name: "inputs" type: "Input" top: "logits" top: "label"
    input_param { shape { dim: 1 dim: 2 } shape { dim: 1 } }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "logits" bottom: "label" top: "loss" }
"""
# The package's own start would import SciPy and scikit-image.
package = util.find_spec("caffe")
assert package is not None
sys.modules["caffe"] = util.module_from_spec(package)
caffe = importlib.import_module("caffe._caffe")
with tempfile.NamedTemporaryFile("w") as file:
    file.write(NET)
    file.flush()
    net = caffe.Net(file.name, 1)
logits, label, loss = net._blobs
logits.data[:], label.data[:] = [0, -200], 1
net._forward(0, 1)
conclude([200], "NumPy", np.logaddexp(0, -200) + 200, loss.data)
