"""Runs an ONNX model for inference: a serialised one, or the path of a user's file."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from samegraph.contracts import Program, Runner, Target
from samegraph.errors import Unavailable, Unsupported
from samegraph.graph.model import Array, Arrays

PROFILER = "runners.profilers.onnxruntime"
_CUDA = "CUDAExecutionProvider"
_ERRORS_ONLY = 3
_REFUSALS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_SOURCE_LINE = re.compile(r"\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)?( \[with .*?\])? ")

Opener = Callable[[bytes | str, Target, ort.SessionOptions], ort.InferenceSession]
"""`open_session`, or the profiler's stand-in for it."""


def configure(target: Target) -> dict[str, Any]:
    on_cuda = target.device == "cuda"
    if on_cuda and _CUDA not in ort.get_available_providers():
        raise Unavailable(f"this build of ONNX Runtime {ort.__version__} has no CUDA")
    if on_cuda and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    ort.set_default_logger_severity(_ERRORS_ONLY)
    ort.disable_telemetry_events()
    # Each dropout call takes the next seed, and small seeds give masks that are alike.
    ort.set_seed(int(np.random.default_rng(target.seed).integers(2**24, 2**30)))
    return {
        "version": ort.__version__,
        "blas": "cuBLAS" if on_cuda else "MLAS",
    }


def create(program: Program, target: Target) -> Runner:
    return InferenceRunner(program, target)


def open_session(
    model: bytes | str, target: Target, options: ort.SessionOptions
) -> ort.InferenceSession:
    options.intra_op_num_threads = target.threads
    options.inter_op_num_threads = 1
    providers: list[Any] = ["CPUExecutionProvider"]
    if target.device == "cuda":
        settings = {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"}
        providers.insert(0, (_CUDA, settings))
    session = ort.InferenceSession(model, options, providers)
    session.disable_fallback()
    session._model_bytes = None  # a copy of the weights, which only the fallback would read
    # It drops a provider whose libraries do not load, and goes on without an error.
    if target.device == "cuda" and _CUDA not in session.get_providers():
        raise Unavailable("ONNX Runtime could not start CUDA, and fell back to the CPU")
    return session


def on_device(array: Array, device: str) -> ort.OrtValue:
    # A copy, because on the CPU the value shares the array's memory and may be written to.
    return ort.OrtValue.ortvalue_from_numpy(np.array(array, order="C"), device, 0)


def _open_file(path: str, target: Target, opener: Opener) -> ort.InferenceSession:
    try:
        session = opener(path, target, ort.SessionOptions())
    except _REFUSALS as error:
        reason = _SOURCE_LINE.sub("", _PREAMBLE.sub("", " ".join(str(error).split()))).strip()
        if re.search("bad_alloc|[Ff]ailed to allocate|out of memory", reason):
            raise
        raise Unsupported(f"ONNX Runtime cannot load the file: {reason[:300]}") from error
    for output in session.get_outputs():
        if not output.type.startswith("tensor") or output.type == "tensor(string)":
            raise Unsupported(f"the output {output.name} is a {output.type}, not an array")
    return session


class InferenceRunner(Runner):
    def __init__(self, program: Program, target: Target, opener: Opener = open_session) -> None:
        super().__init__(program, target)
        if isinstance(program.native, str):
            self._session = _open_file(program.native, target, opener)
        else:
            self._session = opener(program.native, target, ort.SessionOptions())
        self._binding = self._session.io_binding()
        self._bind_outputs()

    def _bind_outputs(self) -> None:
        for name in self.graph.outputs:
            self._binding.bind_output(name, self.target.device)

    def feed(self, inputs: Arrays) -> None:
        self._inputs = {
            name: on_device(array, self.target.device) for name, array in inputs.items()
        }
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)

    def inference(self) -> None:
        if self.graph.opaque:  # a binding keeps the last call's arrays, whose shapes may not fit
            self._bind_outputs()
        self._session.run_with_iobinding(self._binding)

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            self._binding.synchronize_outputs()

    def outputs(self) -> Arrays:
        arrays = self._binding.copy_outputs_to_cpu()
        return {
            name: np.array(array) for name, array in zip(self.graph.outputs, arrays, strict=True)
        }
