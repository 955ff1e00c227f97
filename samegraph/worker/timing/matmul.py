"""Measures a backend's peak FLOP/s, as the rate at which it multiplies two large matrices."""

from statistics import median

import numpy as np

from samegraph.backends.executable import ProgramBuilder
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.worker.timing.clock import time_block

_MS = 300  # how long the product is timed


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
