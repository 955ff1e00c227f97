"""The padding of a window that slides over images."""

import tensorflow as tf

from samegraph.graph.padding import Ints, halves, same_pads, used_pads

from .context import ConversionContext

Padding = str | Ints


def padding_of(sizes: Ints, window: Ints, strides: Ints, pads: Ints) -> Padding:
    """Return VALID or SAME where that equals the pads: more of the fast kernels take a name."""
    pads = used_pads(sizes, window, strides, pads)
    if not any(pads):
        return "VALID"
    outputs_match = all(
        (size + start + end - span) // stride + 1 == -(-size // stride)
        for size, start, end, span, stride in zip(
            sizes, *halves(pads), window, strides, strict=True
        )
    )
    if outputs_match and pads == same_pads(sizes, window, strides):
        return "SAME"
    return pads


def suits_cudnn(pads: Ints, setting: ConversionContext) -> bool:
    """cuDNN takes 2-D pads that are equal at both ends. For others, TensorFlow pads a copy."""
    starts, ends = halves(pads)
    return setting.has_cudnn and len(starts) == 2 and any(starts) and starts == ends


def with_named_padding(
    x: tf.Tensor, padding: Padding, setting: ConversionContext, value: float = 0
) -> tuple[tf.Tensor, str]:
    """Pad explicitly if need be, for the kernels that take only VALID or SAME."""
    if isinstance(padding, str):
        return x, padding
    return tf.pad(x, setting.widths(padding), constant_values=value), "VALID"
