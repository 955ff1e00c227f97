"""Recognises the frameworks' errors for a lack of memory."""

import os
import re

from samegraph.system.cuda_driver import free_share

_CERTAIN = re.compile(
    r"MemoryError|Resource_?Exhausted|out[ _]of[ _]memory|bad_alloc"
    r"|(can't|cannot|failed to) allocate|ALLOC(ATION)?_FAILED|Dst tensor is not initialized"
    r"|is smaller than requested bytes",
    re.I,
)
# These count only if little GPU memory is free, since cuDNN and cuBLAS also give these errors when
# they are installed wrongly.
_ON_A_FULL_GPU = re.compile(
    r"unable to find an engine|CUDNN_STATUS_INTERNAL_ERROR|(CUDNN|CUBLAS)_STATUS_NOT_INITIALIZED"
    r"|No algorithm worked|No valid convolution algorithms|DNN library initialization failed"
    r"|Failed to find any .*convolution algorithm"
)
_FULL_BELOW = 0.1  # the share of the GPU's memory that is free


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error means that the host or the GPU ran out of memory."""
    text = f"{type(error).__name__}: {error}"
    if _CERTAIN.search(text):
        return True
    # A worker on the CPU has an empty CUDA_VISIBLE_DEVICES.
    if not (_ON_A_FULL_GPU.search(text) and os.environ.get("CUDA_VISIBLE_DEVICES")):
        return False
    share = free_share()
    return share is not None and share < _FULL_BELOW
