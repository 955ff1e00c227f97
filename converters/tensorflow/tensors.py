"""Arithmetic and changes of shape."""

import tensorflow as tf

from .table import OPERATORS

OPERATORS.register("Add")(tf.add)
OPERATORS.register("Mul")(tf.multiply)
OPERATORS.register("ReduceSum")(tf.reduce_sum)
OPERATORS.register("Reshape")(tf.reshape)
OPERATORS.register("Transpose")(tf.transpose)


@OPERATORS.register("Concat")
def concat(*parts: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.concat(list(parts), axis)
