"""Interleaves the backends, so that a noisy machine slows them all alike.

A block is one backend's uninterrupted run of timed calls. In a round, the backends alternate in
blocks until each has had about `ROUND_MS` for each sequence of phases. A sequence is a tuple of
phases that one call times together, such as forward and backward. A sample is the time of one call.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

from samegraph.results.records import Row
from samegraph.stats.ranking import TimingRecord

ROUND_MS = 100.0
"""About how long each backend is timed in a round, for each sequence of phases."""
SHORT_BLOCK_MS = 25.0
"""The length of a block where switching between backends is cheap: one process on the CPU."""
MIN_ROUNDS, MAX_ROUNDS = 9, 24
"""The range of the default number of rounds."""
Samples = dict[str, list[float]]
"""The time of each call in ms, by phase."""

# The default rounds, of all backends together, aim at this time for each sequence of phases.
_BUDGET_MS_PER_SEQUENCE = 14_000
# With fewer rounds than this, each further one narrows the intervals a lot. To reach that number,
# the rounds may take this multiple of their usual time.
_ENOUGH_ROUNDS, _LONGEST_OVERRUN = 15, 1.5


class Timed(Protocol):
    """A backend that can be timed in rounds."""

    record: TimingRecord
    step_ms: dict[tuple[str, ...], float]
    """Roughly what one call takes, for each sequence of phases that is timed together."""
    block_ms: float
    """The shortest length of its blocks."""

    def block(self, phases: tuple[str, ...]) -> Samples:
        """Time one block of calls. The result is empty if the backend has failed."""


@dataclass(frozen=True)
class Goal:
    """A question that the rounds go on for, until it is answered or the time is up."""

    seconds: float
    """The limit on the time that the rounds take."""
    is_reached: Callable[[], bool]
    needs: Callable[[TimingRecord], bool] = lambda _: True
    """Whether a backend must stay in the rounds. One that has left does not return."""


def blocks_per_round(step_ms: float, block_ms: float) -> int:
    """How many blocks a backend gets in each round."""
    return max(1, round(ROUND_MS / max(step_ms, block_ms)))


def round_ms(group: Sequence[Timed]) -> float:
    """About how long one round takes."""
    total = 0.0
    for backend in group:
        for step_ms in backend.step_ms.values():
            calls = math.ceil(backend.block_ms / step_ms)
            if step_ms < backend.block_ms:
                calls += 1  # the untimed call that warms the caches
            total += blocks_per_round(step_ms, backend.block_ms) * calls * step_ms
    return total


def default_rounds(group: Sequence[Timed]) -> int:
    """Choose the number of rounds in advance, as stopping at a narrow interval would bias it."""
    budget_ms = _BUDGET_MS_PER_SEQUENCE * max(len(backend.step_ms) for backend in group)
    steps = [step_ms for backend in group for step_ms in backend.step_ms.values()]
    if max(steps) < ROUND_MS:
        return MAX_ROUNDS
    affordable = budget_ms / round_ms(group)
    if affordable < _ENOUGH_ROUNDS:
        affordable = min(_ENOUGH_ROUNDS, _LONGEST_OVERRUN * affordable)
    return max(MIN_ROUNDS, min(MAX_ROUNDS, int(affordable)))


def run_round(
    group: Sequence[Timed], shuffler: Random, after_block: Callable[[Row], None] = lambda _: None
) -> None:
    """Time one round. The backends take their turns in an order that is shuffled every time.

    The timings are recorded only once the round is complete, so that rounds pair up.
    """
    taken: list[tuple[Timed, Samples]] = [(backend, {}) for backend in group]
    for phases in sorted({phases for backend in group for phases in backend.step_ms}):
        waiting = [pair for pair in taken if phases in pair[0].step_ms]
        blocks = 0
        while waiting:
            shuffler.shuffle(waiting)
            for backend, samples in waiting:
                for phase, durations in backend.block(phases).items():
                    samples.setdefault(phase, []).extend(durations)
                after_block(backend.record.row)
            blocks += 1
            waiting = [
                (backend, samples)
                for backend, samples in waiting
                if blocks < blocks_per_round(backend.step_ms[phases], backend.block_ms)
            ]
    for backend, samples in taken:
        for phase, durations in samples.items():
            backend.record.rounds.setdefault(phase, []).append(durations)
