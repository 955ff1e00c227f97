"""Matrix products, dropout and the loss."""

import tensorflow as tf

from ..context import ConversionContext
from ..table import OPERATORS


@OPERATORS.register("MatMul")
def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if len(a.shape) == 2 or len(b.shape) > 2:
        return tf.matmul(a, b)
    # As one product, or the gradient of the weight would be made for each sample and then summed.
    rows = tf.matmul(tf.reshape(a, (-1, a.shape[-1])), b)
    return tf.reshape(rows, (*a.shape[:-1], b.shape[-1]))


def biased(
    y: tf.Tensor, b: tf.Tensor | None, setting: ConversionContext, form: str = "NHWC"
) -> tf.Tensor:
    if b is None:
        return y
    # On the CPU, the gradient of `bias_add` is summed in bfloat16 and soon stops growing.
    if y.dtype == tf.bfloat16 and setting.training and setting.on_onednn:
        return y + b
    return tf.nn.bias_add(y, b, form)


@OPERATORS.register("Gemm")
def gemm(
    x: tf.Tensor,
    w: tf.Tensor,
    b: tf.Tensor | None = None,
    *,
    transpose_b: bool,
    setting: ConversionContext,
) -> tf.Tensor:
    is_captured = isinstance(w, tf.Tensor) and not tf.is_symbolic_tensor(w)
    if is_captured and setting.on_onednn and b is not None and not transpose_b:
        return _with_packed_weight(x, w, b)
    return biased(tf.matmul(x, w, transpose_b=transpose_b), b, setting)


def _with_packed_weight(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The kernel that TensorFlow picks for a constant weight, which it then packs only once."""
    value = tf.compat.v1.AttrValue
    attributes = {
        "T": value(type=x.dtype.as_datatype_enum),
        "num_args": value(i=1),
        "fused_ops": value(list={"s": [b"BiasAdd"]}),
        "is_filter_const": value(b=True),
        "_kernel": value(s=b"MklNameChangeOp"),
    }
    operands = [tf.identity(operand) for operand in (x, w, b)]
    graph = tf.compat.v1.get_default_graph()
    y = graph.create_op("_MklNativeFusedMatMul", operands, name="MatMul", attrs=attributes)
    return y.outputs[0]


@OPERATORS.register("Dropout")
def dropout(x: tf.Tensor, *, ratio: float) -> tf.Tensor:
    return tf.nn.dropout(x, rate=ratio)


@OPERATORS.register("SoftmaxCrossEntropyLoss")
def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
