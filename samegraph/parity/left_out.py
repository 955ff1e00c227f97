"""What the parity gate does with a node that the float64 reference leaves out."""

from enum import StrEnum


class Handling(StrEnum):
    """How such a node is checked. Each value is the text that reports show."""

    COMPARED = "compared with ONNX Runtime and ONNX's reference evaluator"
    RANDOM = "not checked, being random"
    ONE_ENGINE = "not checked alone, since ONNX's reference evaluator cannot run that"
    DISPUTED = "not checked alone, since ONNX Runtime and ONNX's reference evaluator disagree"
    NO_TENSOR = "not checked alone, since the output is not a numeric tensor"
    REFUSED = "not checked alone, since this backend cannot run that"
    UNSUPPORTED = "not supported by this backend, which therefore cannot time the model"
