"""Detects and describes tensors whose correct values do not fit in a precision's range."""

from dataclasses import replace

import numpy as np

from samegraph.enums import Precision
from samegraph.graph.model import Array
from samegraph.results.records import Parity

_TYPES = {Precision.FP16: "float16", Precision.FP64: "float64"}


def _range(precision: Precision) -> tuple[str, float]:
    """The NumPy type with that precision's range, and its maximum. bf16 and tf32 have float32's."""
    name = _TYPES.get(precision, "float32")
    return name, float(np.finfo(name).max)


def largest(array: Array) -> float:
    """The largest finite magnitude in a float array."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind == "f" else 0


def exceeds(array: Array, precision: Precision) -> bool:
    """Whether some finite value is beyond the precision's range."""
    return largest(array) > _range(precision)[1]


def clipped_to_float16(array: Array) -> Array:
    """Replace the values beyond float16's range by its ends."""
    _, limit = _range(Precision.FP16)
    return array.clip(-limit, limit)


def overflow_text(tensor: str, values: Array, precision: Precision) -> str:
    """A message that says how far the tensor is beyond the range."""
    name, limit = _range(precision)
    return f"{tensor} overflows: it reaches {largest(values):.3g}, and {name} ends at {limit:.5g}"


def as_overflow(parity: Parity, text: str) -> Parity:
    """Copy the verdict, with overflow as its cause and `text` added to its detail."""
    return replace(parity, cause="overflow", detail=f"{parity.detail}; {text}")
