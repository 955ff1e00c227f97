"""Searches for the largest batch size or request rate that passes, in few trials."""

import math
from collections.abc import Callable

# A search ends once its lowest failure is within this factor of its highest pass.
_BATCH_TOLERANCE, _RATE_TOLERANCE = 1.03, 1.05
_MAX_GROWTH = 16
_LARGEST_BATCH = 2**24
_MIN_SHARE_OF_CAPACITY = 1 / 16


def next_batch(fits: dict[int, int | None], too_large: int | None, limit: int | None) -> int | None:
    """The batch size to try next, or None when done.

    `fits` has the bytes taken by each size that fit, and `limit` is the bytes available.
    `too_large` is the smallest size that did not fit. Until there is one, the size grows by 2 to 16
    times; after that, the search bisects.
    """
    largest = max(fits, default=0)
    if too_large is None:
        size = min(max(_extrapolated(fits, limit), 2 * largest), _MAX_GROWTH * largest)
        return min(size, _LARGEST_BATCH) if largest < _LARGEST_BATCH else None
    if too_large <= max(largest + 1, _BATCH_TOLERANCE * largest):
        return None
    return (largest + too_large) // 2


def _extrapolated(fits: dict[int, int | None], limit: int | None) -> int:
    """Extrapolate linearly to the batch size whose memory reaches the limit. 0 if unknown."""
    known = sorted((size, used) for size, used in fits.items() if used is not None)
    if limit is None or len(known) < 2:
        return 0
    (small, small_bytes), (large, large_bytes) = known[-2:]
    return int(large + (limit - large_bytes) * (large - small) / max(1, large_bytes - small_bytes))


def highest_rate(passes: Callable[[float, int], bool], capacity: float) -> float | None:
    """Bisect for the highest rate that `passes`, or return None if none does.

    Random arrivals cannot be served at the full `capacity`, so the search starts below it.
    `passes` takes a rate, and the least number of trials that are left, its own included.
    """
    low, high = capacity / 2, capacity
    while not passes(low, 1 + _bisections(low, high)):
        low, high = low / 2, low
        if low < _MIN_SHARE_OF_CAPACITY * capacity:
            return None
    for left in range(_bisections(low, high), 0, -1):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if passes(middle, left) else (low, middle)
    return low


def _bisections(low: float, high: float) -> int:
    return math.ceil(math.log2(math.log(high / low, _RATE_TOLERANCE)))
