"""What some operators must know beside their attributes: the images' layout, and the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from samegraph.graph.model import Graph
from samegraph.graph.padding import Ints, halves
from samegraph.graph.passes.layout import SPATIAL
from samegraph.graph.shapes import GATES

_NEED_CONTEXT = {*SPATIAL, *GATES, "Gemm"}


@dataclass(frozen=True)
class ConversionContext:
    data_format: str
    training: bool
    kernels: str
    """oneDNN or Eigen on the CPU, GPU, or XLA."""
    threads: int
    has_cudnn: bool

    @property
    def on_onednn(self) -> bool:
        return self.kernels == "oneDNN"

    @property
    def channel_axis(self) -> int:
        return 1 if self.data_format == "nchw" else -1

    def given_to(self, graph: Graph) -> Graph:
        """Give this context to the nodes that need it, as their attribute `setting`."""
        nodes = tuple(
            replace(node, attributes=node.attributes | {"setting": self})
            if node.op in _NEED_CONTEXT
            else node
            for node in graph.nodes
        )
        return replace(graph, nodes=nodes)

    def format_of(self, axes: int) -> str:
        """TensorFlow's name for the layout, under a window with so many axes."""
        return self.data_format.upper().replace("HW", "DHW"[-axes:])

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[2:] if self.data_format == "nchw" else shape[1:-1])

    def per_axis(self, values: Sequence[Any], other: Any) -> list[Any]:
        """The window's values, with `other` for the batch and the channels."""
        return [other, other, *values] if self.data_format == "nchw" else [other, *values, other]

    def widths(self, pads: Ints) -> list[list[int]]:
        return self.per_axis(list(map(list, zip(*halves(pads), strict=True))), [0, 0])

    def as_channels_last(self, kernel: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
        """Run a kernel that takes only NHWC, transposing around it if need be."""
        if self.data_format == "nhwc":
            return kernel(x)
        return tf.transpose(kernel(tf.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))
