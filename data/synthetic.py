"""Seeded random batches that fit a graph's inputs."""

import numpy as np

from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays, Graph


def batch(graph: Graph, seed: int) -> Arrays:
    random = np.random.default_rng([seed, 1])  # not the stream that made the weights
    inputs: Arrays = {}
    for name in graph.inputs:
        kind = graph.types[name]
        if kind.is_float:
            values = random.standard_normal(kind.shape, dtype=np.float32)
            # Pooling makes all white noise look alike, so the samples differ in contrast too.
            values[seed % 2 :: 2] *= 1.25
            values[1 - seed % 2 :: 2] *= 0.75
            inputs[name] = values.astype(kind.dtype, copy=False)
        else:
            inputs[name] = random.integers(_choices(graph, name), size=kind.shape).astype(
                kind.dtype
            )
    return inputs


def _choices(graph: Graph, name: str) -> int:
    """How many values an integer input may take, going by the node that reads it."""
    for node in graph.nodes_of("SoftmaxCrossEntropyLoss"):
        if node.inputs[1] == name:
            return graph.types[node.inputs[0]].shape[1]
    raise Unsupported(f"cannot tell the range of the integer input {name}")
