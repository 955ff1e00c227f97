"""IREE reads ONNX, so its operators are those of ONNX Runtime's inference."""

from ..onnxruntime.table import INFERENCE

OPERATORS = INFERENCE.copy_for("IREE")
