"""ONNX Runtime's operators for inference, less what OpenVINO lacks."""

from samegraph.graph.decompositions.table import DECOMPOSITIONS

from ..onnxruntime.table import INFERENCE

OPERATORS = INFERENCE.copy_for("OpenVINO")
OPERATORS.rewrite("Pad", when=lambda x, mode, **_: mode == "wrap")(DECOMPOSITIONS["Pad"])
