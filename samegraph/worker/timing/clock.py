"""The timing loop that every backend shares. It runs in the worker."""

from collections.abc import Callable, Sequence

from samegraph.backends.contracts import Runner
from samegraph.stats.rounds import ROUND_MS, Samples


def phase_sequences(runner: Runner) -> list[tuple[str, ...]]:
    """The sequences of phases to time. The last sequence is a whole step.

    Forward and backward share a sequence, since each backward call needs a forward call before it.
    They need none where `time_all_phases` can take their times from within each iteration.
    """
    if not runner.graph.training:
        return [("inference",)]
    if runner.missing_iteration:
        return [("forward", "backward")]
    if runner.iteration_parts():
        return [("iteration",)]
    return [("forward", "backward"), ("iteration",)]


def time_block(
    runner: Runner,
    phases: Sequence[str],
    min_ms: float = ROUND_MS,
    drop_first: bool = False,
    now_ns: Callable[[], int] | None = None,
    min_calls: int = 1,
) -> Samples:
    """Time one block: a run of back-to-back calls of the phases. Returns each call's ms by phase.

    The block lasts at least `min_ms`, and calls each phase at least `min_calls` times.
    """
    calls = [getattr(runner, phase) for phase in phases]
    samples = _time_calls(runner, calls, min_ms, drop_first, min_calls, now_ns)
    return dict(zip(phases, samples, strict=True))


def _time_calls(
    runner: Runner,
    calls: Sequence[Callable[[], None]],
    min_ms: float,
    drop_first: bool,
    min_calls: int,
    now_ns: Callable[[], int] | None = None,
) -> list[list[float]]:
    synchronize = runner.synchronize
    now_ns = now_ns or runner.clock
    if drop_first:  # make one untimed call, since the previous worker left the caches cold
        for call in calls:
            call()
    synchronize()
    samples: list[list[float]] = [[] for _ in calls]
    deadline = now_ns() + min_ms * 1e6
    while True:
        for call, durations in zip(calls, samples, strict=True):
            start = now_ns()
            call()
            synchronize()
            durations.append((now_ns() - start) / 1e6 / runner.batches_per_call)
        if now_ns() >= deadline and len(samples[0]) >= min_calls:
            return samples


def time_all_phases(
    runner: Runner, phases: Sequence[str], min_ms: float, drop_first: bool, min_calls: int
) -> Samples:
    """Time one block. If an iteration has parts, also give its forward and backward times."""
    parts = runner.iteration_parts() if "iteration" in phases else []
    if not parts:
        return time_block(runner, phases, min_ms, drop_first, min_calls=min_calls)
    forward, backward, update = _time_calls(runner, parts, min_ms, drop_first, min_calls)
    whole = [sum(times) for times in zip(forward, backward, update, strict=True)]
    return {"forward": forward, "backward": backward, "iteration": whole}
