"""One reader for each ONNX operator: a function that builds it from canonical nodes."""

from . import (  # noqa: F401 (they register their readers)
    elementwise,
    indexing,
    norms,
    quantised,
    recurrent,
    reductions,
    resizing,
    sequences,
    spatial,
    tensors,
    transformers,
)
