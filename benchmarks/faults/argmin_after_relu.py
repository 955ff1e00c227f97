"""Grappler removes a ReLU before an argmin, although the ReLU makes ties."""

import numpy as np
import tensorflow as tf

from .verdict import conclude


def first_smallest(x: tf.Tensor) -> tf.Tensor:
    return tf.argmin(tf.nn.relu(x), axis=1)


x = np.array([[3, -1, -2]], np.float32)
conclude([1], "NumPy", np.maximum(x, 0).argmin(axis=1), tf.function(first_smallest)(x).numpy())
