"""Runs an ONNX model on OpenCV's own DNN engine: a serialised one, or the path of a file."""

import re
from typing import Any

import cv2
import numpy as np

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unavailable, Unsupported
from samegraph.graph.model import Arrays

from ..common.engines import Float32Engine

_PLACE_IN_SOURCE = re.compile(r"OpenCV\(\S+\) \S+: error: \([^)]*\)|in function '[^']*'|\n>")


def configure(target: Target) -> dict[str, Any]:
    if not hasattr(cv2.dnn, "ENGINE_OPENCV"):
        raise Unavailable(f"OpenCV {cv2.__version__} lacks the DNN engine of release 5.1")
    cv2.setNumThreads(target.threads)
    return {"version": cv2.__version__, "blas": "OpenCV's own"}


def create(program: Program, target: Target) -> Runner:
    return InferenceRunner(program, target)


class InferenceRunner(Float32Engine):
    name = "OpenCV"
    errors = (cv2.error,)

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        model = program.native
        if isinstance(model, bytes):
            model = np.frombuffer(model, np.uint8)
        with self.refusing("read"):
            # Name the engine, since some builds can also hand the model to ONNX Runtime.
            self._net = cv2.dnn.readNetFromONNX(model, cv2.dnn.ENGINE_OPENCV)
        if self._net.empty():  # it only logs the cause
            cause = "it lacks one of its operators, or its nodes are not in order"
            raise Unsupported(f"OpenCV cannot read the model: {cause}")
        self._output_names = [program.handles.get(name, name) for name in self.graph.outputs]

    def reason_of(self, text: str) -> str:
        return _PLACE_IN_SOURCE.sub("", text)

    def weight_types(self) -> list[str]:
        layers = (self._net.getLayer(name).type for name in self._net.getLayerNames())
        products = (kind for kind in layers if kind.startswith(("Conv", "Gemm", "MatMul")))
        return ["integer" if "Int8" in kind else "float32" for kind in products]

    def feed(self, inputs: Arrays) -> None:
        with self.refusing("take the inputs of"):
            for name, array in inputs.items():
                # Or an array of three axes would be taken for an image with interleaved channels.
                tensor = cv2.Mat(np.array(array, order="C"), wrap_channels=False)
                self._net.setInput(tensor, self.program.handles.get(name, name))

    def run(self) -> None:
        self._outputs = self._net.forward(self._output_names)

    def outputs(self) -> Arrays:
        return {
            name: np.array(x) for name, x in zip(self.graph.outputs, self._outputs, strict=True)
        }
