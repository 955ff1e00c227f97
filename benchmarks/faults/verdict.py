"""Compares an engine's result with the right value. It keeps to Python 3.6, for Caffe."""

import sys
from typing import Any

import numpy as np


def conclude(right: Any, source: str, confirmation: Any, result: Any) -> None:
    """Print the three values, and exit. `confirmation` is the value that `source` gives."""
    print("by hand:", np.ravel(right).tolist())
    print(f"{source}:", np.ravel(confirmation).tolist())
    print("the engine:", np.ravel(result).tolist())
    if not _agree(confirmation, right):
        print("The sources disagree, so this shows nothing.")
        sys.exit(2)
    is_right = _agree(result, right)
    print("The engine is right." if is_right else "The engine is WRONG.")
    sys.exit(0 if is_right else 1)


def _agree(values: Any, right: Any) -> bool:
    values, right = np.ravel(values), np.ravel(right)
    if values.shape != right.shape:
        return False
    if values.dtype.kind != "f":
        return bool(np.array_equal(values, right))
    return bool(np.allclose(values, right, rtol=1e-4, atol=1e-6))
