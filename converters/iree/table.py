"""ONNX Runtime's operators for inference, less what IREE lacks or computes wrongly."""

from ..onnxruntime.table import INFERENCE

OPERATORS = INFERENCE.copy_for("IREE")
