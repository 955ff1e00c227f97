"""A brief timing trial of one backend's layouts. It runs in the worker."""

from collections.abc import Mapping
from itertools import count
from statistics import median

from samegraph.backends.contracts import Runner
from samegraph.worker.timing.clock import phase_sequences, time_block
from samegraph.worker.timing.heap import keep_freed_memory, release_freed_memory

_BLOCK_MS = 40
# Each is (fewest, most) rounds: while the usual layout leads, and while another does. Switching
# takes more rounds, since the choice is cached and must not come from a brief slowdown.
_ROUNDS, _ROUNDS_TO_SWITCH = (2, 5), (6, 10)
_CLEAR_LEAD = 1.15  # the trial stops early if every other layout is this many times slower


def time_layouts(runners: Mapping[str, Runner]) -> dict[str, float]:
    """Time the runners interleaved, and return each layout's best step time in ms.

    All must have had their first call, and the usual layout must come first.
    """
    keep_freed_memory()
    for runner in runners.values():  # one untimed step each, to grow the heap
        time_block(runner, phase_sequences(runner)[-1], min_ms=0)
    times: dict[str, list[float]] = {name: [] for name in runners}
    order = list(runners)[::-1]
    for number in count(1):
        # Reverse the order in each round, so that no layout always runs first.
        order.reverse()
        for name in order:
            samples = time_block(runners[name], phase_sequences(runners[name])[-1], _BLOCK_MS)
            times[name].append(sum(map(median, samples.values())))
        best, *others = sorted(times.values(), key=min)
        fewest, most = _ROUNDS if best is next(iter(times.values())) else _ROUNDS_TO_SWITCH
        is_clear = all(min(other) > _CLEAR_LEAD * median(best) for other in others)
        if not others:  # a layout timed alone gets the most rounds, for a GPU to reach full speed
            is_clear, most = False, _ROUNDS_TO_SWITCH[1]
        if number >= (fewest if is_clear else most):
            break
    release_freed_memory()
    return {name: min(each) for name, each in times.items()}
