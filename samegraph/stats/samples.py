"""95% intervals of figures that are measured on a sample of a model's inputs."""

import math

import numpy as np

from samegraph.graph.model import Array
from samegraph.stats.student import critical_value

MIN_SAMPLES = 8
"""The fewest samples that give an interval."""


def jackknife_interval(value: float, left_out: Array) -> list[float] | None:
    """The interval of a positive figure, from its values with each sample left out in turn.

    It is symmetric on a logarithmic scale, since a few hard samples make errors lopsided.
    """
    count = len(left_out)
    if count < MIN_SAMPLES or not (0 < value < math.inf and np.isfinite(left_out).all()):
        return None
    deviation = math.sqrt((count - 1) * float(np.var(left_out))) / value
    factor = math.exp(min(critical_value(0.05, min(count - 1, 1000)) * deviation, 50))
    return [value / factor, value * factor]
