"""Matrix products, dropout and the loss."""

from typing import Any

import keras
from keras import ops

from .broadcasting import biased
from .table import OPERATORS

OPERATORS.register("MatMul")(ops.matmul)


@OPERATORS.register("Gemm")
def dense(x: Any, w: Any, b: Any = None, *, transpose_b: bool) -> Any:
    y = ops.matmul(x, ops.transpose(w) if transpose_b else w)
    return y if b is None else biased(y, b)


@OPERATORS.register("Dropout")
def dropout(x: Any, *, ratio: float, seeds: keras.random.SeedGenerator) -> Any:
    return keras.random.dropout(x, ratio, seed=seeds)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: Any, labels: Any) -> Any:
    # Given a sigmoid's own result, Keras on TensorFlow would use what went into the sigmoid.
    logits = ops.reshape(logits, tuple(logits.shape))
    return ops.mean(ops.sparse_categorical_crossentropy(labels, logits, from_logits=True))
