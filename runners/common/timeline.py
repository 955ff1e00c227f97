"""Sorts a profiler's events into steps, and says what their times mean on a GPU."""

from bisect import bisect_right
from collections.abc import Iterable

from samegraph.backends.contracts import Event

DEVICE_TIMES = "Times are those of the GPU's kernels; work on the host is left out."
LAUNCH_TIMES = "These are the times that the host took to launch each operator, not the GPU's."


def by_step(events: Iterable[Event], starts_ms: list[float]) -> list[list[Event]]:
    """Group events by the step in which they start. Those before the first step are dropped."""
    starts_ms = sorted(starts_ms)
    steps: list[list[Event]] = [[] for _ in starts_ms]
    for event in sorted(events, key=lambda event: event.start_ms):
        if begun := bisect_right(starts_ms, event.start_ms):
            steps[begun - 1].append(event)
    return steps
