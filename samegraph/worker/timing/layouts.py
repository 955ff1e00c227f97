"""A brief race between one backend's layouts. It runs in the worker."""

from collections.abc import Mapping
from itertools import count
from statistics import median

from samegraph.backends.contracts import Runner
from samegraph.worker.timing.clock import passes_of, time_block
from samegraph.worker.timing.heap import keep_freed_memory, release_freed_memory

_BLOCK_MS = 40
# The fewest and the most. The outcome is cached, so an upset must be more than a slow spell.
_ROUNDS, _ROUNDS_FOR_AN_UPSET = (2, 5), (6, 10)
_CLEAR_LEAD = 1.15


def race(runners: Mapping[str, Runner]) -> dict[str, float]:
    """Each one's best time for a step, in ms. All have had a first call; the usual one is first."""
    keep_freed_memory()
    for runner in runners.values():  # so that the heap has grown
        time_block(runner, passes_of(runner)[-1], least_ms=0)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for number in count(1):
        for name in list(runners)[:: 1 if number % 2 else -1]:
            samples = time_block(runners[name], passes_of(runners[name])[-1], _BLOCK_MS)
            times[name].append(sum(map(median, samples.values())))
        best, *others = sorted(times.values(), key=min)
        fewest, most = _ROUNDS if best is next(iter(times.values())) else _ROUNDS_FOR_AN_UPSET
        is_clear = all(min(other) > _CLEAR_LEAD * median(best) for other in others)
        if not others:  # its rival is timed apart, so its best must come after a GPU has sped up
            is_clear, most = False, _ROUNDS_FOR_AN_UPSET[1]
        if number >= (fewest if is_clear else most):
            break
    release_freed_memory()
    return {name: min(each) for name, each in times.items()}
