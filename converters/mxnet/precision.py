"""What MXNet computes in each precision, and the casts for the half ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import mxnet as mx

from samegraph.config.precisions import HALF_TYPES
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.edges import producers_of, use_counts
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.precision import mixed
from samegraph.graph.shapes import PRODUCTS

from .operators.spatial import is_even
from .storage import stored_dtype
from .weights import with_constants_folded

# Their kernels refuse float64, or round something to float32.
NOT_IN_FLOAT64 = (
    *("Clip", "Elu", "Gelu", "HardSigmoid", "LeakyRelu"),
    *("GroupNormalization", "LRN", "Resize", "RNN"),
)
_AS_CANONICAL = {"FullyConnected": "Gemm", "AttentionScores": "MatMul", "AttentionMix": "MatMul"}
_PRODUCTS_IN_BFLOAT16 = ("Conv", "FullyConnected")
_FOLLOW_IN_BFLOAT16 = (
    *("AveragePool", "BatchNormalization", "Concat", "GlobalAveragePool", "Reshape"),
    *("Elu", "Gelu", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
)
_ORIGINAL = "as converted"


def check_precision(graph: Graph, target: Target) -> None:
    match target.precision, target.device:
        case Precision.FP16, "cpu":
            raise Unsupported("MXNet has no float16 convolution or matrix product for the CPU")
        case Precision.BF16, "cuda":
            raise Unsupported("MXNet has bfloat16 only on the CPU")
        case Precision.BF16, _ if graph.training:
            raise Unsupported("MXNet computes a dense layer's gradients in float32, not bfloat16")
        case Precision.BF16, _ if not _has_bfloat16():
            raise Unsupported("MXNet's oneDNN has bfloat16 only for processors with AVX-512")
        case Precision.FP64, _ if graph.training and graph.nodes_of("Erf"):
            raise Unsupported(
                "MXNet's gradient of Erf, and so of GELU, is only as exact as float32"
            )


@cache
def _has_bfloat16() -> bool:
    x = mx.nd.amp_cast(mx.nd.ones((1, 1, 1, 1)), dtype=stored_dtype("bfloat16"))
    try:
        mx.nd.Convolution(x, x.copy(), kernel=(1, 1), num_filter=1, no_bias=True).wait_to_read()
    except mx.MXNetError:
        return False
    return True


def with_casts(graph: Graph, precision: str) -> Graph:
    """Insert casts with the shared pass, showing it each node as the canonical one most like it."""
    if precision not in HALF_TYPES:
        return graph
    disguise = _in_bfloat16(graph) if precision == Precision.BF16 else _in_float16
    nodes = tuple(
        replace(node, op=disguise(node), attributes=node.attributes | {_ORIGINAL: node})
        for node in graph.nodes
    )
    graph = mixed(replace(graph, nodes=nodes), precision)
    return with_constants_folded(replace(graph, nodes=tuple(map(_revealed, graph.nodes))))


def _revealed(node: Node) -> Node:
    original = node.attributes.get(_ORIGINAL, node)
    return replace(node, op=original.op, attributes=original.attributes)


def _in_float16(node: Node) -> str:
    if node.op == "WithScalar":
        return str(node.attributes["op"])
    return _AS_CANONICAL.get(node.op, node.op)


def _in_bfloat16(graph: Graph) -> Callable[[Node], str]:
    """Choose how each node appears to the shared pass in bfloat16.

    Only oneDNN has the type: MXNet's own kernels refuse it, or crash.
    """
    ops = {node.op for node in graph.nodes}
    if lacking := ops.intersection(PRODUCTS).difference(_PRODUCTS_IN_BFLOAT16):
        raise Unsupported(
            "MXNet has bfloat16 only for convolutions and products by weights,"
            f" and not for this model's {', '.join(sorted(lacking))}"
        )
    producers, read = producers_of(graph), use_counts(graph)

    def disguise(node: Node) -> str:
        if node.op in _PRODUCTS_IN_BFLOAT16 or _is_on_onednn(node, graph, producers, read):
            return _AS_CANONICAL.get(node.op, node.op)
        return "in float32"

    return disguise


def _is_on_onednn(node: Node, graph: Graph, producers: dict[str, Node], read: Counter[str]) -> bool:
    shapes = {graph.types[name].shape for name in node.inputs}
    if any(len(graph.types[name].shape) not in (2, 4) for name in (node.inputs[0], node.output)):
        return False
    match node.op:
        case "Add":
            return len(shapes) == 1
        case "MaxPool":
            return is_even(node.attributes["pads"])
        case "Clip":  # which oneDNN has only as the end of a convolution
            producer = producers.get(node.inputs[0])
            bounds = node.attributes
            return bool(
                producer
                and producer.op == "Conv"
                and read[producer.output] == 1
                and not bounds["low"]
            )
    return node.op in _FOLLOW_IN_BFLOAT16
