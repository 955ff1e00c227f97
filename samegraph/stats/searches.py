"""Searches for the largest load that still passes, where each try is dear."""

import math
from collections.abc import Callable

_CLOSE_BATCHES, _CLOSE_RATES = 1.03, 1.05
_GREATEST_LEAP = 16
_LARGEST_BATCH = 2**24
_LEAST_SHARE_OF_CAPACITY = 1 / 16


def next_batch(fits: dict[int, int | None], too_large: int | None, limit: int | None) -> int | None:
    """The size to try next, if any. `fits` has the bytes that each size took."""
    largest = max(fits, default=0)
    if too_large is None:
        leap = min(max(_predicted(fits, limit), 2 * largest), _GREATEST_LEAP * largest)
        return min(leap, _LARGEST_BATCH) if largest < _LARGEST_BATCH else None
    if too_large <= max(largest + 1, _CLOSE_BATCHES * largest):
        return None
    return (largest + too_large) // 2


def _predicted(fits: dict[int, int | None], limit: int | None) -> int:
    known = sorted((size, used) for size, used in fits.items() if used is not None)
    if limit is None or len(known) < 2:
        return 0
    (small, little), (large, much) = known[-2:]
    return int(large + (limit - much) * (large - small) / max(1, much - little))


def highest_rate(passes: Callable[[float], bool], capacity: float) -> float | None:
    """Random arrivals cannot be served at the full `capacity`, so the search starts below it."""
    low, high = capacity / 2, capacity
    while not passes(low):
        low, high = low / 2, low
        if low < _LEAST_SHARE_OF_CAPACITY * capacity:
            return None
    while high > _CLOSE_RATES * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low
