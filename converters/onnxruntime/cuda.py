"""The tables for CUDA, in which what its provider has no kernel for becomes other operators."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.builder import GraphBuilder, Tensor
from samegraph.graph.decompositions.table import DECOMPOSITIONS
from samegraph.graph.flow import upstream
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.operators import OperatorTable
from samegraph.graph.padding import Ints, halves
from samegraph.graph.passes.layout import Layout
from samegraph.graph.passes.splits import with_splits

from .table import INFERENCE, TRAINING, settled

_NHWC = (0, 2, 3, 1)


def table_for_cuda(training: bool, target: Target) -> OperatorTable:
    return _training_table(target) if training else _inference_table()


def _inference_table() -> OperatorTable:
    table = INFERENCE.copy_for("ONNX Runtime")
    # cuDNN has the other kind of each.
    table.rewrite("RNN", lambda *_, activation: activation != "Tanh")(DECOMPOSITIONS["RNN"])
    table.rewrite("GRU", lambda *_, linear_before_reset: not linear_before_reset)(
        DECOMPOSITIONS["GRU"]
    )
    return table


def _training_table(target: Target) -> OperatorTable:
    table = TRAINING.copy_for("ONNX Runtime training")
    for op in ("GRU", "LSTM"):
        table.rewrite(op)(DECOMPOSITIONS[op])
    table.rewrite("ArgMax", lambda x, axis: x.is_float)(_first_largest)
    table.rewrite("Conv", _has_uneven_pads)(_pad_first)
    table.rewrite("AveragePool", _tiles_the_image)(_mean_of_tiles)
    # A convolution might round its input to TF32, which a pool does not.
    average = _mean_of_slices if target.precision == Precision.TF32 else _mean_by_convolution
    table.rewrite("AveragePool", lambda x, pads, **_: not any(pads))(average)
    return table


def _first_largest(x: Tensor, *, axis: int) -> Tensor:
    """Decompose ArgMax, for which the training release has no CUDA kernel in its opset."""
    length = x.shape[axis]
    is_largest = x.apply("Equal", settled(x.reduce("ReduceMax", [axis]))).cast("float32")
    countdown = np.arange(length, 0, -1).reshape([-1 if n == axis else 1 for n in range(x.rank)])
    steps_left = settled((is_largest * countdown).reduce("ReduceMax", [axis]))
    return (-steps_left + length).cast("int64")


def _has_uneven_pads(*_: TensorType, pads: Ints, **__: Any) -> bool:
    """Whether start and end pads differ.

    The gradient kernel gives cuDNN only those at the start.
    """
    starts, ends = halves(pads)
    return starts != ends


def _pad_first(x: Tensor, *weights: Tensor, pads: Ints, **window: Any) -> Tensor:
    return x.pad(*halves(pads)).apply("Conv", *weights, pads=(0,) * len(pads), **window)


def _tiles_the_image(x: TensorType, *, kernel: Ints, strides: Ints, pads: Ints, **_: Any) -> bool:
    axes = zip(x.shape[2:], kernel, strides, strict=True)
    return not any(pads) and all(n == k or (k == step and n % k == 0) for n, k, step in axes)


def _mean_of_tiles(x: Tensor, *, kernel: Ints, **_: Any) -> Tensor:
    batch, channels, *sizes = x.shape
    counts = [size // side for size, side in zip(sizes, kernel, strict=True)]
    split = [length for pair in zip(counts, kernel, strict=True) for length in pair]
    tiles = x.reshape(batch * channels, *split)
    means = tiles.reduce("ReduceMean", range(2, tiles.rank, 2))
    return means.reshape(batch, channels, *counts)


def _mean_of_slices(x: Tensor, **window: Any) -> Tensor:
    mean: Tensor = DECOMPOSITIONS["AveragePool"](x, **window)
    return mean


def _mean_by_convolution(x: Tensor, *, kernel: Ints, strides: Ints, pads: Ints, **_: Any) -> Tensor:
    """Average by convolving with ones, which every precision stores exactly."""
    channels = x.shape[1]
    ones = x.builder.constant(np.ones((channels, 1, *kernel)), x.dtype)
    window = {"kernel": kernel, "strides": strides, "pads": pads, "dilations": (1,) * len(kernel)}
    sums = x.apply("Conv", ones, groups=channels, filters=channels, **window)
    return sums * (1 / math.prod(kernel))


def with_slices_merged(graph: Graph) -> Graph:
    """Merge slices into Splits for training.

    Only those that the loss depends on are merged, since Split's gradient leaves out the other
    parts.
    """
    assert graph.loss is not None
    return with_splits(graph, among=upstream(graph, graph.loss))


def with_images_channels_last(graph: Graph) -> tuple[Graph, Layout]:
    """The model takes NHWC images and transposes them, which cancels the provider's Transpose."""
    fresh_name = GraphBuilder(graph.types).fresh_name
    convolved = {node.inputs[0] for node in graph.nodes_of("Conv")}.difference(graph.outputs)
    images = [x for x in graph.inputs if x in convolved and len(graph.types[x].shape) == 4]
    copies = {name: fresh_name(f"{name}:nchw") for name in images}
    types, nodes = dict(graph.types), []
    for name, copy in copies.items():
        kind = types[copy] = graph.types[name]
        types[name] = replace(kind, shape=tuple(kind.shape[axis] for axis in _NHWC))
        nodes.append(Node(copy, "Transpose", (name,), copy, {"perm": (0, 3, 1, 2)}))
    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(copies.get(x, x) for x in node.inputs)))
    return replace(graph, nodes=tuple(nodes), types=types), Layout(dict.fromkeys(images, _NHWC))
