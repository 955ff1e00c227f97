"""ONNX Runtime's operators for inference, less what OpenCV lacks or computes wrongly."""

from samegraph.graph.builder import Tensor

from ..onnxruntime.table import INFERENCE

OPERATORS = INFERENCE.copy_for("OpenCV")


@OPERATORS.rewrite("Equal", when=lambda a, b: a.dtype == "bool")
def equal(a: Tensor, b: Tensor) -> Tensor:
    return a.cast("int32").apply("Equal", b.cast("int32"))


@OPERATORS.rewrite("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """Its kernel takes the logarithm of the softmax, which underflows for a very low logit."""
    shifted = x - x.reduce("ReduceMax", [axis])
    return shifted - shifted.apply("Exp").reduce("ReduceSum", [axis]).apply("Log")
