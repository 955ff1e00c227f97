"""Seeded random batches that fit a graph's inputs."""

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph, TensorType


def batch(graph: Graph, seed: int) -> Arrays:
    random = np.random.default_rng([seed, 1])  # not the stream that made the weights
    inputs: Arrays = {}
    for name in graph.inputs:
        kind = graph.types[name]
        if name in graph.ranges:
            values = random.integers(graph.ranges[name], size=kind.shape)
        elif "mask" in name.lower() and name not in graph.targets:
            values = _mask(name, kind)
        elif kind.is_float:
            values = _noise(kind, random, seed)
        else:  # nothing shows its range, and these two suit any use
            values = random.integers(256 if kind.dtype == "uint8" else 2, size=kind.shape)
        inputs[name] = np.asarray(values, kind.dtype)
    return inputs


def _noise(kind: TensorType, random: np.random.Generator, seed: int) -> Array:
    values = random.standard_normal(kind.shape or 1, dtype=np.float32)
    # Pooling makes all white noise look alike, so the samples differ in contrast too.
    values[seed % 2 :: 2] *= 1.25
    values[1 - seed % 2 :: 2] *= 0.75
    return values.reshape(kind.shape)


def _mask(name: str, kind: TensorType) -> Array:
    """Mask the last quarter of every other sample, since a uniform mask would test nothing."""
    seen = np.ones(kind.shape, bool)
    if seen.ndim > 1 and (hidden := kind.shape[-1] // 4):
        seen[::2, ..., -hidden:] = False
    return ~seen if "padding" in name.lower() else seen  # PyTorch's marks what is hidden
