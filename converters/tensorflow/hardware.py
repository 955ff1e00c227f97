"""Whose kernels TensorFlow runs on a device, and which precisions those really compute in."""

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port, _pywrap_utils

from samegraph.config.precisions import HALF_TYPES, check_device_has
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported

_AMPERE = (8, 0)


def kernels_for(target: Target) -> str:
    if target.device != "cpu":
        return "GPU"
    return (
        "oneDNN"
        if _pywrap_util_port.IsMklEnabled() and target.precision != Precision.FP64
        else "Eigen"
    )


def check_precision(target: Target) -> None:
    precision, device = target.precision, target.device
    check_device_has(precision, device)
    needs_ampere = device == "cuda" and precision in (Precision.TF32, Precision.BF16)
    if needs_ampere and _capability() < _AMPERE:
        raise Unsupported(f"below compute capability 8.0, TensorFlow runs {precision} in float32")
    if precision in HALF_TYPES and device == "cpu" and not _onednn_has(target):
        raise Unsupported(
            f"oneDNN has no {precision} on this processor, and TensorFlow would emulate it"
        )


def _capability() -> tuple[int, ...]:
    """Return the lowest compute capability among the worker's GPUs."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return min(tuple(each.get("compute_capability", _AMPERE)) for each in details)


def _onednn_has(target: Target) -> bool:
    ask = getattr(_pywrap_utils, "IsDataTypeSupportedByOneDNNOnThisCPU", None)  # not in 2.14
    dtype = tf.as_dtype(HALF_TYPES[target.precision])
    return bool(ask and kernels_for(target) == "oneDNN" and ask(dtype))
