"""Finds the operators that ONNX Runtime leaves to the CPU, from a profile of a session's first run.

The provider takes the nodes that it has kernels for, and the rest go to the CPU without an error.
"""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime as ort

from samegraph.config.settings import Target

from .sessions import open_session, provider_for

_LARGEST_SHAPE = 16
"""Elements. Arithmetic on shapes belongs on the CPU, in every framework."""


class PlacementWatch:
    """Opens sessions that profile themselves until `finish` is called."""

    def __init__(self) -> None:
        self._folder = TemporaryDirectory()
        self._sessions: list[ort.InferenceSession] = []

    def open(
        self, model: bytes | str, target: Target, options: ort.SessionOptions
    ) -> ort.InferenceSession:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(self._folder.name, str(len(self._sessions))))
        self._sessions.append(open_session(model, target, options))
        return self._sessions[-1]

    def finish(self) -> list[str]:
        """The operators that have run on the CPU."""
        with self._folder:
            profiles = [json.loads(Path(x.end_profiling()).read_bytes()) for x in self._sessions]
        return sorted({op for profile in profiles for op in cpu_operators(profile)})


def fallback_caveat(target: Target, operators: list[str]) -> str:
    return f"{provider_for(target)[0]} left {', '.join(operators)} to the default CPU provider"


def cpu_operators(profile: list[dict[str, Any]]) -> set[str]:
    kernels = [event["args"] for event in profile if "provider" in event.get("args", {})]
    copied = [
        x for kernel in kernels if kernel["op_name"] == "MemcpyToHost" for x in _tensors(kernel)
    ]
    copies_values = any("float" in dtype or dtype == "double" for dtype, _ in copied)
    return {
        kernel["op_name"]
        for kernel in kernels
        if kernel["provider"] == "CPUExecutionProvider"
        and (copies_values or any(size > _LARGEST_SHAPE for _, size in _tensors(kernel)))
    }


def _tensors(kernel: dict[str, Any]) -> list[tuple[str, int]]:
    """The type and the number of elements of each input and output."""
    tensors = [*kernel["input_type_shape"], *kernel["output_type_shape"]]
    return [(dtype, math.prod(shape)) for tensor in tensors for dtype, shape in tensor.items()]
