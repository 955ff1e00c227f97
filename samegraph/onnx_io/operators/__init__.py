"""One function per ONNX operator, which writes it in canonical nodes."""

from . import (  # noqa: F401 (they register their readers)
    elementwise,
    indexing,
    norms,
    recurrent,
    reductions,
    resizing,
    sequences,
    spatial,
    tensors,
)
from .table import READERS

__all__ = ["READERS"]
