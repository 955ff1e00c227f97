"""ONNX Runtime's inference with every node in TensorRT.

No flag for half precision is set. The network is then strongly typed, and TensorRT keeps to the
model's own casts. It uses TF32 unless the worker's `NVIDIA_TF32_OVERRIDE` forbids that.
"""

from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import onnx.parser
import onnxruntime as ort

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unsupported

from . import runner as plain
from .sessions import open_session, require

_PROVIDER = "TensorrtExecutionProvider", {"trt_engine_cache_enable": "False"}
_TRIAL = """<ir_version: 10, opset_import: ["": 21]>
    trial (float[1] x) => (float[1] y) { y = Relu(x) }"""
_open = partial(open_session, provider=_PROVIDER)


def configure(target: Target) -> dict[str, Any]:
    require(_PROVIDER)
    details = plain.configure(target)
    with suppress(ImportError):  # without this wheel, the loader may find the system's libraries
        import_module("tensorrt_libs")
    # Later, a provider that does not start would look like one that turns every node down.
    _open(onnx.parser.parse_model(_TRIAL).SerializeToString(), target, ort.SessionOptions())
    return details | {"blas": "TensorRT"}


def create(program: Program, target: Target) -> Runner:
    if any(kind.dtype == "float64" for kind in program.graph.types.values()):
        raise Unsupported("TensorRT computes float64 as float32")
    return plain.CompilingRunner(program, target, _open)
