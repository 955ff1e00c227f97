"""The precisions that a run can ask for. docs/reference/precision.md describes them."""

from samegraph.enums import Precision
from samegraph.errors import Unsupported

BITS = {"fp32": 24, "tf32": 11, "fp16": 11, "bf16": 8, "fp64": 53}
"""The bits of the significand, in the operands of convolutions and matrix products."""
HALF_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


def roundoff(precision: str) -> float:
    """The largest relative error of one rounding."""
    return 2.0 ** -BITS[precision]


def is_narrow(precision: str) -> bool:
    """Whether it has fewer significand bits than fp32."""
    return BITS[precision] < BITS[Precision.FP32]


def changes_types(precision: str) -> bool:
    """Whether its tensors have another type than float32."""
    return precision not in (Precision.FP32, Precision.TF32)


def check_device_has(precision: str, device: str) -> None:
    """Raise `Unsupported` if this kind of device lacks the precision."""
    if precision == Precision.TF32 and device != "cuda":
        raise Unsupported("tf32 exists only on CUDA")
    if precision == Precision.FP64 and device == "mps":
        raise Unsupported("Apple's GPU has no float64")
