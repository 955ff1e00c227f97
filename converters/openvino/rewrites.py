"""ONNX Runtime's operators for inference, less those that OpenVINO lacks or gets wrong."""

from samegraph.graph.decompositions import DECOMPOSITIONS
from samegraph.graph.operators import Condition

from ..onnxruntime.table import INFERENCE

OPERATORS = INFERENCE.copy_for("OpenVINO")


def _decompose(op: str, when: Condition) -> None:
    OPERATORS.rewrite(op, when)(DECOMPOSITIONS[op])


_decompose("Pad", when=lambda x, mode, **_: mode == "wrap")
