"""Compiles an ONNX model for inference on the CPU: a serialised one, or the path of a file."""

import re
import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unavailable, Unsupported
from samegraph.graph.model import Arrays, Graph

from ..common import engines

# Importing this tool reports the import, and older releases ignore the variable that forbids it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

from . import precision as precision  # noqa: E402
from .backends import HINT  # noqa: E402

GENERATOR = "runners.openvino.generation"
PROFILER = "runners.openvino.profiler"
DEVICE = "CPU"
_REFUSALS = (
    RuntimeError,
    ov.frontend.GeneralFailure,
    ov.frontend.NotImplementedFailure,
    ov.frontend.OpConversionFailure,
    ov.frontend.OpValidationFailure,
)
_BOILERPLATE = re.compile(
    r"(Exception from|Check '.*?' failed at) \S+:\d+:|FrontEnd API failed with \w+:"
    r"|Model wasn't fully converted.*|-- \S+ with a message:|Summary:[\s\S]*"
    r"|While validating (ONNX )?node| '\w+::.*' with friendly_name"
)
_UNKNOWN_OPERATORS = re.compile(r"No conversion rule found for operations: (.*)")


def configure(target: Target) -> dict[str, Any]:
    if target.device != "cpu":
        raise Unavailable(f"the OpenVINO runner does not use {target.device}")
    return {"version": ov.__version__.partition("-")[0], "blas": "oneDNN"}


def create(program: Program, target: Target) -> Runner:
    if HINT.value_in(target) == "throughput":
        return ThroughputRunner(program, target)
    return InferenceRunner(program, target)


def settings_for(target: Target) -> dict[str, Any]:
    hint = HINT.value_in(target)
    # For throughput, OpenVINO chooses the number of streams from the model and the threads.
    streams = {"NUM_STREAMS": 1} if hint == "latency" else {}
    return {
        **precision.settings(target.precision),
        **streams,
        "PERFORMANCE_HINT": hint.upper(),
        "INFERENCE_NUM_THREADS": target.threads,
        # Or it would take no more threads than there are physical cores.
        "ENABLE_HYPER_THREADING": True,
        # A process knows nothing of the cores that other workers pin themselves to.
        "ENABLE_CPU_PINNING": False,
    }


def _reason_of(text: str) -> str:
    unknown = _UNKNOWN_OPERATORS.search(text)
    return f"it has no {unknown[1]}" if unknown else _BOILERPLATE.sub("", text)


def refusing(action: str) -> AbstractContextManager[None]:
    return engines.refusing(f"OpenVINO cannot {action} the model", _REFUSALS, _reason_of)


def _input_names(model: ov.Model, graph: Graph) -> list[str]:
    """The graph's name for each port.

    Ports are in the file's order, but an input that goes into a dropout loses its name.
    """
    if len(model.inputs) == len(graph.inputs):
        return list(graph.inputs)
    names = [name for port in model.inputs for name in graph.inputs if name in port.names]
    if len(names) != len(model.inputs):
        raise Unsupported("OpenVINO finds other inputs in the model than it declares")
    return names


def _fix_shapes(model: ov.Model, shapes: list[tuple[int, ...]]) -> None:
    fixed = [ov.PartialShape(list(shape)) for shape in shapes]
    if [port.partial_shape for port in model.inputs] != fixed:
        model.reshape(dict(enumerate(fixed)))


def _output_indices(model: ov.Model, graph: Graph) -> dict[str, int]:
    indices = {name: index for index, port in enumerate(model.outputs) for name in port.names}
    if lost := [name for name in graph.outputs if name not in indices]:
        raise Unsupported(f"OpenVINO drops the output {lost[0]}")
    return {name: indices[name] for name in graph.outputs}


class InferenceRunner(Runner):
    counts_time = False
    """Whether OpenVINO times each operator."""

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        core = ov.Core()
        with refusing("read"):
            model = core.read_model(program.native)
        self._inputs = _input_names(model, self.graph)
        self._outputs = _output_indices(model, self.graph)
        with refusing("fix the shapes of"):
            _fix_shapes(model, [self.graph.types[name].shape for name in self._inputs])
        precision.check_model(model)
        with refusing("compile"):
            settings = settings_for(target) | {"PERF_COUNT": self.counts_time}
            self.compiled = core.compile_model(model, DEVICE, settings)
            self._request = self.compiled.create_infer_request()
        precision.check_compiled(self.compiled, model, target.precision)
        if (threads := self.compiled.get_property("INFERENCE_NUM_THREADS")) != target.threads:
            self.caveat = f"OpenVINO takes {threads} of the {target.threads} threads asked for"

    def weight_types(self) -> list[str]:
        return precision.weight_types(self.compiled)

    def feed(self, inputs: Arrays) -> None:
        precision.check_inputs(inputs)
        for index, name in enumerate(self._inputs):
            self._request.get_input_tensor(index).data[...] = inputs[name]

    def inference(self) -> None:
        try:
            self._request.infer(share_outputs=True)
        except RuntimeError:  # kernels for shapes that depend on values are made only now
            with refusing("run"):
                raise

    def synchronize(self) -> None:
        """`infer` returns when it has finished."""

    def outputs(self) -> Arrays:
        tensors = self._request.output_tensors
        return {name: np.array(tensors[index].data) for name, index in self._outputs.items()}


class ThroughputRunner(InferenceRunner):
    """Runs the batch in as many concurrent requests as OpenVINO recommends.

    The throughput hint divides the threads among streams, and one request would use only one.
    """

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        count = self.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self.batches_per_call = count
        others = [self.compiled.create_infer_request() for _ in range(count - 1)]
        self._requests = [self._request, *others]
        if count > 1:
            note = (
                f"it runs {count} requests at once. Its time is per batch, and a request's latency"
                f" is about {count} times that"
            )
            self.caveat = f"{self.caveat}; {note}" if self.caveat else note

    def feed(self, inputs: Arrays) -> None:
        super().feed(inputs)
        for request in self._requests[1:]:
            for index, name in enumerate(self._inputs):
                request.get_input_tensor(index).data[...] = inputs[name]

    def inference(self) -> None:
        try:
            for request in self._requests:
                request.start_async()
            for request in self._requests:
                request.wait()
        except RuntimeError:
            with refusing("run"):
                raise
