"""A brief race between one backend's layouts. It runs in the worker."""

from collections.abc import Mapping
from statistics import median

from samegraph.contracts import Runner
from samegraph.measuring.clock import passes_of, time_block
from samegraph.measuring.heap import keep_freed_memory, release_freed_memory

_BLOCK_MS = 40
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5
_CLEAR_LEAD = 1.15


def race(runners: Mapping[str, Runner]) -> dict[str, float]:
    """Each one's milliseconds for a whole step. They take turns, and have had their first call."""
    keep_freed_memory()
    for runner in runners.values():  # so that the heap has grown
        time_block(runner, passes_of(runner)[-1], least_ms=0)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for number in range(_MOST_ROUNDS):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            samples = time_block(runners[name], passes_of(runners[name])[-1], _BLOCK_MS)
            times[name].append(sum(map(median, samples.values())))
        best, *others = sorted(times.values(), key=median)
        if number + 1 >= _FEWEST_ROUNDS and all(min(x) > _CLEAR_LEAD * max(best) for x in others):
            break
    release_freed_memory()
    return {name: median(each) for name, each in times.items()}
