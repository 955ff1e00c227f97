"""Measures a backend's peak FLOP/s and memory bandwidth, on products of large matrices."""

from statistics import median

import numpy as np

from samegraph.backends.executable import ProgramBuilder
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.worker.timing.clock import time_block

_MS = 300  # how long the product is timed
_BANDWIDTH_SHAPE = (65_536, 1024)  # 268 MB, which is more than a processor's caches hold


def matmul_rate(builder: ProgramBuilder, side: int) -> float:
    """The FLOP/s of a product of square matrices.

    The operands are random, because a GPU draws less power when it multiplies zeros.
    """
    types = dict.fromkeys(("a", "b", "product"), TensorType((side, side)))
    node = Node("product", "MatMul", ("a", "b"), "product")
    executable = builder.build(Graph((node,), types, node.inputs, (node.output,)))
    random = np.random.default_rng(0)
    executable.feed({name: random.standard_normal((side, side), np.float32) for name in "ab"})
    samples = time_block(executable.runner, ["inference"], _MS, drop_first=True, min_calls=3)
    # A product takes 2 * side**3 FLOP, and the times are in ms.
    return 2000 * side**3 / median(samples["inference"])


def read_bandwidth(builder: ProgramBuilder) -> float:
    """The bytes per second that a dense layer reads at batch size 1."""
    rows, columns = _BANDWIDTH_SHAPE
    shapes = {"x": (1, columns), "weight": (rows, columns), "y": (1, rows)}
    types = {name: TensorType(shape) for name, shape in shapes.items()}
    node = Node("y", "Gemm", ("x", "weight"), "y", {"transpose_b": True})
    weight = np.random.default_rng(0).random(_BANDWIDTH_SHAPE, np.float32)
    graph = Graph((node,), types, ("x",), ("y",), {"weight": weight}, ("weight",))
    executable = builder.build(graph)
    executable.feed({"x": weight[:1]})
    samples = time_block(executable.runner, ["inference"], _MS, drop_first=True, min_calls=3)
    return 1000 * weight.nbytes / min(samples["inference"])
