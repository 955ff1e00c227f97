"""Compiles an ONNX model for inference on the CPU: a serialised one, or the path of a file."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from samegraph.contracts import Program, Runner, Target
from samegraph.errors import Unavailable, Unsupported
from samegraph.graph.model import Arrays, Graph

# Importing this tool reports the import, and older releases ignore the variable that forbids it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov

from .openvino_precision import FULL_PRECISION, check_compiled, check_inputs, check_model

_DEVICE = "CPU"
_OUT_OF_MEMORY = re.compile(r"bad_alloc|(failed to|cannot) allocate|out of memory", re.I)
_SOURCE_LINE = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:")
_UNKNOWN_OPERATORS = re.compile(r"No conversion rule found for operations: (.*)")


def configure(target: Target) -> dict[str, Any]:
    if target.device != "cpu":
        raise Unavailable(f"the OpenVINO runner does not use {target.device}")
    return {"version": ov.__version__.partition("-")[0], "blas": "oneDNN"}


def create(program: Program, target: Target) -> Runner:
    return InferenceRunner(program, target)


def _settings(target: Target) -> dict[str, Any]:
    return FULL_PRECISION | {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": target.threads,
        # Or it would take no more threads than there are physical cores.
        "ENABLE_HYPER_THREADING": True,
        # Every process would pin itself to the same first cores, whatever else runs there.
        "ENABLE_CPU_PINNING": False,
    }


def _refusal(action: str, error: Exception) -> Exception:
    if _OUT_OF_MEMORY.search(str(error)):
        return MemoryError(str(error))
    unknown = _UNKNOWN_OPERATORS.search(str(error))
    reason = f"it has no {unknown[1]}" if unknown else _SOURCE_LINE.sub("", str(error))
    return Unsupported(f"OpenVINO cannot {action} the model: {' '.join(reason.split())[:300]}")


@contextmanager
def _refusing(action: str) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except RuntimeError as error:
        raise _refusal(action, error) from error


def _fix_shapes(model: ov.Model, graph: Graph) -> None:
    shapes = {
        port: ov.PartialShape(list(graph.types[name].shape))
        for name, port in _by_name(model.inputs, graph.inputs).items()
    }
    if any(port.partial_shape != shape for port, shape in shapes.items()):
        model.reshape(shapes)


def _by_name(ports: list[Any], names: tuple[str, ...]) -> dict[str, Any]:
    """A port may have several names, and an input that nothing reads may have no port."""
    known = {name: port for port in ports for name in port.names}
    return {name: known[name] for name in names if name in known}


class InferenceRunner(Runner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        core = ov.Core()
        with _refusing("read"):
            model = core.read_model(program.native)
            _fix_shapes(model, self.graph)
        check_model(model)
        with _refusing("compile"):
            self.compiled = core.compile_model(model, _DEVICE, _settings(target))
            self._request = self.compiled.create_infer_request()
        check_compiled(self.compiled)
        self._inputs = _by_name(self.compiled.inputs, self.graph.inputs)
        self._outputs = _by_name(self.compiled.outputs, self.graph.outputs)
        if lost := [name for name in self.graph.outputs if name not in self._outputs]:
            raise Unsupported(f"OpenVINO drops the output {lost[0]}")
        if (threads := self.compiled.get_property("INFERENCE_NUM_THREADS")) != target.threads:
            self.caveat = f"OpenVINO takes {threads} of the {target.threads} threads asked for"

    def feed(self, inputs: Arrays) -> None:
        check_inputs(inputs)
        for name, port in self._inputs.items():
            self._request.get_tensor(port).data[...] = inputs[name]

    def inference(self) -> None:
        try:
            self._request.infer(share_outputs=True)
        except RuntimeError as error:  # kernels for shapes that depend on values are made only now
            raise _refusal("run", error) from error

    def synchronize(self) -> None:
        """`infer` returns when it has finished."""

    def outputs(self) -> Arrays:
        tensors = {name: self._request.get_tensor(port) for name, port in self._outputs.items()}
        return {name: np.array(tensor.data) for name, tensor in tensors.items()}
