"""Recovers the decimal numbers that ONNX stores as float32."""

import numpy as np


def as_written(number: float) -> float:
    """Undo ONNX's rounding to float32: an epsilon of 1e-5 must be 1e-5 to agree in float64."""
    return float(str(np.float32(number)))
