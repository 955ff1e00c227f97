"""Runs a small ONNX graph on the engine that the script's argument names."""

import os
import sys
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from .verdict import conclude


def _onnxruntime(model: bytes, inputs: dict[str, Any]) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)[0]


def _openvino(model: bytes, inputs: dict[str, Any]) -> Any:
    # Importing this tool would send telemetry.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return compiled(inputs)[0]


def _opencv(model: bytes, inputs: dict[str, Any]) -> Any:
    import cv2

    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8), cv2.dnn.ENGINE_OPENCV)
    for name, array in inputs.items():
        net.setInput(cv2.Mat(array, wrap_channels=False), name)
    return net.forward()


def _reference_evaluator(model: bytes, inputs: dict[str, Any]) -> Any:
    return ReferenceEvaluator(model).run(None, inputs)[0]


_EVALUATOR = "ONNX's reference evaluator"
_ENGINES = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "opencv": _opencv,
    _EVALUATOR: _reference_evaluator,
}


def check(graph: str, right: Any, source: str = _EVALUATOR, **inputs: Any) -> None:
    """Run a graph in ONNX's text form on the engine and on the second `source`, and exit."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {graph}')
    onnx.checker.check_model(model)
    confirmation = _ENGINES[source](model.SerializeToString(), inputs)
    result = _ENGINES[sys.argv[1]](model.SerializeToString(), inputs)
    conclude(right, source, confirmation, result)
