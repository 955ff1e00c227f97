"""With oneDNN, Grappler fuses maximum(c * x, x) into a leaky ReLU, even if c is above 1."""

import os

import numpy as np

from .verdict import conclude

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # TensorFlow reads it on import
import tensorflow as tf


def larger(x: tf.Tensor) -> tf.Tensor:
    return tf.maximum(x * 2, x)


x = np.array([[-1, 3]], np.float32)
conclude([-1, 6], "NumPy", np.maximum(x * 2, x), tf.function(larger)(x).numpy())
