"""Refuses a language model that cannot fit in memory, before the work starts."""

from samegraph.errors import UsageError
from samegraph.system.limits import available_memory

# A backend holds the weights once, and most need a second copy while they load them.
_WEIGHT_COPIES = 2
# To bound a node of a quantised file, the reference holds about this many copies of its weight.
_LARGEST_COPIES = 16
# The reference holds a cache or logits in float64, and in float32 before and after a change.
_TENSOR_COPIES = 4
_FRAMEWORK_BYTES = 10**9


def check_memory(
    model: str, weight_bytes: int, tensor_bytes: int = 0, largest_bytes: int = 0
) -> None:
    """Raise `UsageError` unless one backend fits. `tensor_bytes` is for the cache and logits.

    `weight_bytes` is the weights' size in float32, to which the reference expands any others.
    `largest_bytes` is that of the largest weight, for a quantised or half-precision file.
    """
    for_weights = max(_WEIGHT_COPIES * weight_bytes, weight_bytes + _LARGEST_COPIES * largest_bytes)
    needed = for_weights + _TENSOR_COPIES * tensor_bytes + _FRAMEWORK_BYTES
    if needed <= (free := available_memory()):
        return
    sizes = f"{weight_bytes / 1e9:.1f} GB of weights in float32"
    if tensor_bytes > weight_bytes:
        advice = "lower --batch-size, --prompt-tokens or --new-tokens"
        sizes += f" and {tensor_bytes / 1e9:.1f} GB of cache and logits"
    else:
        advice = "free some memory, or choose a smaller model"
    raise UsageError(
        f"{model} needs about {needed / 1e9:.1f} GB of memory for its {sizes}, and"
        f" {free / 1e9:.1f} GB is free; {advice}"
    )
