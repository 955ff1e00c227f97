"""One reader for each ONNX operator: a function that builds it from canonical nodes."""

from . import (  # noqa: F401 (they register their readers)
    attention,
    bitwise,
    control_flow,
    einsum,
    elementwise,
    indexing,
    losses,
    norms,
    quantised,
    recurrent,
    reductions,
    resizing,
    sampling,
    scatters,
    selection,
    sequences,
    signals,
    spatial,
    tensors,
    transformers,
)
