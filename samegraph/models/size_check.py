"""Refuses a model that cannot fit in memory or on disk, before the work starts."""

import shutil
from dataclasses import dataclass

from samegraph.enums import Mode
from samegraph.errors import UsageError
from samegraph.files.cache import cache_folder
from samegraph.graph.model import LARGE_WEIGHTS
from samegraph.run_config import RunConfig
from samegraph.system.limits import available_memory

# A backend holds the weights once, and most need a second copy while they load them.
_WEIGHT_COPIES = 2
# In training, the reference holds the weights and gradients of several runs at once.
_COPIES_IN_TRAINING = 12
# To bound a node of a quantised file, the reference holds about this many copies of its weight.
_LARGEST_COPIES = 10
# The reference holds a cache or logits in float64, and in float32 before and after a change.
_TENSOR_COPIES = 4
_FRAMEWORK_BYTES = 10**9
# Expanded weights are in temporary files and in the stored graphs: 2.7 copies for a 4-bit decoder.
_EXPANDED_COPIES = 3


@dataclass(frozen=True)
class ModelSize:
    """The sizes that decide how much memory and disk a model needs."""

    weight_count: int
    narrow_bytes: int | None = None
    """The size of a quantised or half-precision file. None for a float32 model."""
    largest_count: int = 0
    """The number of values in the largest weight of such a file."""
    tensor_bytes: int = 0
    """The size of a decoder's cache and logits."""
    frozen_count: int = 0
    """How many of the weights a module does not train."""
    needs_export: bool = False
    """Whether its weights have yet to be written to an ONNX file."""


def check_size(config: RunConfig, size: ModelSize) -> None:
    """Raise `UsageError` if a large model leaves no room for the reference or for one backend."""
    if size.weight_count + size.tensor_bytes // 4 >= LARGE_WEIGHTS:
        _check_memory(config, size)
        _check_disk(config, size)


def _check_memory(config: RunConfig, size: ModelSize) -> None:
    weight_bytes = size.narrow_bytes or 4 * size.weight_count
    needed = _WEIGHT_COPIES * weight_bytes
    purpose = f"its {weight_bytes / 1e9:.1f} GB of weights"
    advice = "free some memory, or choose a smaller model"
    is_verified = not config.settings.no_verify
    if is_verified and size.narrow_bytes:
        needed = max(needed, _LARGEST_COPIES * 4 * size.largest_count)
    elif is_verified and Mode.TRAIN in config.modes and config.backends_for(Mode.TRAIN):
        needed = max(needed, _COPIES_IN_TRAINING * 4 * (size.weight_count - size.frozen_count))
        purpose = f"checking the gradients of {purpose}"
        if Mode.INFER in config.modes:
            advice = "add --mode infer (to export, --inference-only), which needs far less"
    if size.tensor_bytes > weight_bytes:
        purpose += f" and {size.tensor_bytes / 1e9:.1f} GB of cache and logits"
        advice = "lower --batch-size, --prompt-tokens or --new-tokens"
    needed += _TENSOR_COPIES * size.tensor_bytes + _FRAMEWORK_BYTES
    if needed > (free := available_memory()):
        raise UsageError(
            f"{config.model.name} needs about {needed / 1e9:.1f} GB of memory for {purpose}, and"
            f" {free / 1e9:.1f} GB is free; {advice}"
        )


def _check_disk(config: RunConfig, size: ModelSize) -> None:
    copies = _EXPANDED_COPIES if size.narrow_bytes else int(size.needs_export)
    needed, folder = copies * 4 * size.weight_count, cache_folder("scratch")
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{config.model.name} needs about {needed / 1e9:.1f} GB in {folder.parent} for its"
            f" weights in float32, and {free / 1e9:.1f} GB is free; free some space, or set"
            " SAMEGRAPH_CACHE to a folder on a larger disk"
        )
