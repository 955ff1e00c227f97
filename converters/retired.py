"""What Caffe, CNTK and Deeplearning4j share: float32 alone, even padding, and few operators."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.builder import Tensor
from samegraph.graph.edges import producers_of, use_counts
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.operators import OperatorTable, Scope
from samegraph.graph.padding import Ints, halves, spans

LOWEST = float(np.finfo(np.float32).min)
_EXACT_INTEGERS = 2**24
# Their gradients do not need their outputs.
_FORGETFUL = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm")


def lowered(graph: Graph, target: Target, operators: OperatorTable, framework: str) -> Graph:
    """Lower the graph, and refuse all but float32.

    These frameworks hold labels as floats, and compute with no other integers.
    """
    if target.precision != Precision.FP32:
        raise Unsupported(f"the {framework} converter has only fp32")
    graph = operators.lower(graph)
    for node in graph.nodes:
        kinds = [graph.types[name] for name in (*node.inputs, node.output)]
        is_label = node.op in ("SoftmaxCrossEntropyLoss", "Cast") and _is_small(
            graph, node.inputs[-1]
        )
        floats = kinds[-1:] if is_label else kinds
        if odd := next((kind.dtype for kind in floats if kind.dtype != "float32"), None):
            raise Unsupported(f"the {framework} converter has no {node.op} of {odd}")
        if not all(kind.size for kind in kinds):
            raise Unsupported(f"{framework} has no empty tensors, as at node {node.name}")
    return graph


def _is_small(graph: Graph, name: str) -> bool:
    return graph.ranges.get(name, 0) <= _EXACT_INTEGERS and name not in graph.weights


def noting_spent_inputs(graph: Graph, net: Any) -> Scope:
    """Sets the net's `may_overwrite` for each node whose first input is needed no more."""
    producers, reads = producers_of(graph), use_counts(graph)

    def note(_: int, node: Node) -> AbstractContextManager[None]:
        producer = producers.get(node.inputs[0])
        net.may_overwrite = bool(
            producer and producer.op in _FORGETFUL and reads[producer.output] == 1
        )
        return nullcontext()

    return note


def is_even(x: TensorType, *_: Any, kernel: Ints, strides: Ints, pads: Ints, **rest: Any) -> bool:
    """Whether the same windows come of padding each axis's end as much as its start."""
    window = spans(kernel, rest.get("dilations") or (1,) * len(kernel))
    sizes = x.shape[2:]
    starts = halves(pads)[0]
    return _counts(sizes, window, strides, (*starts, *starts)) == _counts(
        sizes, window, strides, pads
    )


def _counts(sizes: Ints, window: Ints, strides: Ints, pads: Ints) -> list[int]:
    axes = zip(sizes, window, strides, *halves(pads), strict=True)
    return [(size + start + end - span) // stride + 1 for size, span, stride, start, end in axes]


def padded_apart(op: str, value: float = 0) -> Callable[..., Tensor]:
    """A rewrite that leaves the operator no padding of its own."""

    def rewrite(x: Tensor, *weights: Tensor, pads: Ints, **window: Any) -> Tensor:
        padded = x.pad(*halves(pads), value=value)
        return padded.apply(op, *weights, pads=(0,) * len(pads), **window)

    return rewrite


def new_table(framework: str) -> OperatorTable:
    operators = OperatorTable(framework)
    operators.register("Reshape")(lambda x, *, shape: x.reshape(shape))
    operators.register("Cast")(lambda x, *, dtype: x.reshape(x.shape))  # labels are floats already
    operators.rewrite("MatMul", when=lambda _, b: len(b.shape) == 2)(_by_a_matrix)
    return operators


def table_of_layers(framework: str) -> OperatorTable:
    """Make the table of a framework that has layers but little arithmetic."""
    operators = new_table(framework)
    operators.rewrite("Conv", when=lambda *x, **rest: not is_even(*x, **rest))(padded_apart("Conv"))
    operators.rewrite("Neg")(lambda x: x * -1)
    operators.rewrite("Sub")(lambda a, b: a + -b)
    operators.rewrite("Div", when=lambda a, _: a.dtype == "float32")(_divided)
    operators.rewrite("Min")(lambda a, b: -(-a).apply("Max", -b))
    operators.rewrite("Sqrt")(lambda x: x.apply("Pow", 0.5))
    operators.rewrite("ReduceMean")(_mean)
    operators.rewrite("ReduceSum")(_sum)
    operators.rewrite("ReduceMax")(_largest)
    return operators


def _divided(a: Tensor, b: Tensor) -> Tensor:
    return a * b.apply("Pow", -1)


def _by_a_matrix(a: Tensor, b: Tensor) -> Tensor:
    rows = a.reshape(-1, a.shape[-1]).apply("Gemm", b, transpose_b=False)
    return rows.reshape(*a.shape[:-1], b.shape[1])


def _mean(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return _pooled(x, axes, keepdims, "AveragePool", count_pads=True)


def _sum(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return _mean(x, axes=axes, keepdims=keepdims) * math.prod(x.shape[axis] for axis in axes)


def _largest(x: Tensor, *, axes: Ints, keepdims: bool) -> Tensor:
    return _pooled(x, axes, keepdims, "MaxPool")


def _pooled(x: Tensor, axes: Ints, keepdims: bool, pool: str, **settings: bool) -> Tensor:
    """One pool for each run of neighbouring axes."""
    shape = list(x.shape)
    for first in (axis for axis in axes if axis - 1 not in axes):
        end = next(axis for axis in range(first, len(shape) + 1) if axis not in axes)
        length = math.prod(shape[first:end])
        x = x.reshape(math.prod(shape[:first]), 1, length, -1)
        if pool == "AveragePool" and x.shape[3] == 1:
            x = x.apply("GlobalAveragePool")
        else:
            x = x.apply(pool, kernel=(length, 1), strides=(1, 1), pads=(0,) * 4, **settings)
        shape[first:end] = [1] * (end - first)
    return x.reshape(*(size for axis, size in enumerate(shape) if keepdims or axis not in axes))


def is_image(x: TensorType, *_: Any, **__: Any) -> bool:
    return len(x.shape) == 4


def fixed_number(graph: Graph, name: str | None) -> float | None:
    """The value of a weight that is one number, and that training leaves alone."""
    if name not in graph.weights or graph.types[name].size != 1 or is_trained(graph, name):
        return None
    return float(graph.weights[name].item())


def is_trained(graph: Graph, name: str) -> bool:
    return graph.training and name in graph.parameters
