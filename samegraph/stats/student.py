"""Student's t distribution, which the standard library lacks."""

import math
from functools import cache


@cache
def critical_value(error: float, degrees: int) -> float:
    """The t that is exceeded, in either direction, with probability `error`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        if _probability_within(middle, degrees) < 1 - error:
            low = middle
        else:
            high = middle
    return math.sqrt(degrees) * math.tan(high)


def _probability_within(angle: float, degrees: int) -> float:
    """The probability that |t| is below sqrt(degrees) * tan(angle).

    This is the finite series of Abramowitz and Stegun, 26.7.3 and 26.7.4.
    """
    is_odd = degrees % 2 == 1
    term = math.cos(angle) if is_odd else 1.0
    total = 0.0
    for power in range(degrees % 2, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return 2 / math.pi * (angle + total) if is_odd else total
