"""What ONNX Runtime computes in each precision."""

from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.passes.precision import mixed

_NOT_IN_FLOAT64_ON_CPU = (
    *("AveragePool", "Elu", "Gelu", "GroupNormalization", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("GRU", "LRN", "LSTM", "Resize", "RNN", "Softplus"),
)
_NOT_IN_BFLOAT16 = ("Clip", "Elu", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Pad")


def check_precision(graph: Graph, target: Target) -> None:
    convolves = graph.nodes_of("Conv") or graph.nodes_of("ConvTranspose")
    match target.precision, target.device:
        case Precision.FP16, "cpu":
            raise Unsupported("ONNX Runtime's CPU provider computes float16 products in float32")
        case Precision.BF16, "cpu":
            raise Unsupported("ONNX Runtime's CPU provider has no bfloat16 products")
        case Precision.BF16 | Precision.FP64, "mps":
            raise Unsupported(f"Core ML has no {target.precision}")
        case Precision.BF16, _ if graph.training and convolves:
            raise Unsupported("ONNX Runtime's training release has no bfloat16 convolution")
        case Precision.FP64, _ if graph.training:
            raise Unsupported("ONNX Runtime has no float64 kernels for its loss and optimisers")
        case Precision.FP64, "cpu" if convolves:
            raise Unsupported("ONNX Runtime's CPU provider has no float64 convolution")


def lacking(graph: Graph, target: Target) -> tuple[str, ...]:
    """The operators to decompose, for want of a kernel."""
    if target.device != "cpu":
        return ()
    in_float64 = {node.op for node in graph.nodes if graph.types[node.output].dtype == "float64"}
    is_fp64 = target.precision == Precision.FP64
    return tuple(op for op in _NOT_IN_FLOAT64_ON_CPU if is_fp64 or op in in_float64)


def with_casts(graph: Graph, precision: str) -> Graph:
    # Batch norm wants its statistics in the type of its input.
    in_float32 = ("BatchNormalization", *(_NOT_IN_BFLOAT16 if precision == Precision.BF16 else ()))
    return mixed(graph, precision, in_float32)
