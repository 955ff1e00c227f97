"""Matrix products, dropout and the loss."""

import tensorflow as tf

from .table import OPERATORS


@OPERATORS.register("MatMul")
def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if len(a.shape) == 2 or len(b.shape) > 2:
        return tf.matmul(a, b)
    # As one product, or the gradient of the weight would be made for each sample and then summed.
    rows = tf.matmul(tf.reshape(a, (-1, a.shape[-1])), b)
    return tf.reshape(rows, (*a.shape[:-1], b.shape[-1]))


@OPERATORS.register("Gemm")
def gemm(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor | None = None, *, transpose_b: bool) -> tf.Tensor:
    y = tf.matmul(x, w, transpose_b=transpose_b)
    return y if b is None else tf.nn.bias_add(y, b)


@OPERATORS.register("Dropout")
def dropout(x: tf.Tensor, *, ratio: float) -> tf.Tensor:
    return tf.nn.dropout(x, rate=ratio)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
