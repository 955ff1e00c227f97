"""Interleaves the backends, so that a noisy machine slows them all alike.

A block is one backend's uninterrupted run of timed calls. A round has one block of each backend for
each sequence of phases. Here a sample is the time of one call.

A sequence is a tuple of phases that one call times together, such as forward and backward.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

from samegraph.results.records import Row
from samegraph.stats.ranking import TimingRecord

BLOCK_MS = 100.0
"""The shortest length of a block."""
Samples = dict[str, list[float]]
"""The time of each call in ms, by phase."""


_MIN_ROUNDS, _MAX_ROUNDS = 9, 24
# If every call is shorter than this, the most rounds are run. Otherwise the rounds, of all backends
# together, aim at this budget for each sequence of phases.
_FAST_MS = 50
_BUDGET_MS_PER_SEQUENCE = 9_000
# The default number of timings, and the time limit, of each backend. p99 needs 368 timings.
_LATENCY_SAMPLES, _LATENCY_BUDGET_MS = 400, 3_000


class Timed(Protocol):
    """A backend that can be timed in rounds."""

    record: TimingRecord
    step_ms: dict[tuple[str, ...], float]
    """Roughly what one call takes, for each sequence of phases that is timed together."""

    def block(self, phases: tuple[str, ...]) -> Samples:
        """Time one block of calls. The result is empty if the backend has failed."""


def default_rounds(group: Sequence[Timed]) -> int:
    """Choose the number of rounds in advance, as stopping at a narrow interval would bias it."""
    round_ms = sum(_block_ms(step) for backend in group for step in backend.step_ms.values())
    if all(step < _FAST_MS for backend in group for step in backend.step_ms.values()):
        return _MAX_ROUNDS
    budget_ms = _BUDGET_MS_PER_SEQUENCE * max(len(backend.step_ms) for backend in group)
    return max(_MIN_ROUNDS, min(_MAX_ROUNDS, int(budget_ms / round_ms)))


def calls_per_block(samples: int | None, rounds: int, step_ms: float) -> int:
    """The calls per block that give `samples` timings in all.

    By default, aim at enough timings for p99, unless that would take too long.
    """
    return math.ceil((samples or min(_LATENCY_SAMPLES, _LATENCY_BUDGET_MS / step_ms)) / rounds)


def _block_ms(step_ms: float) -> float:
    """How long a block takes. A step shorter than `BLOCK_MS` gets one more, untimed, call."""
    return step_ms if step_ms >= BLOCK_MS else step_ms * (math.ceil(BLOCK_MS / step_ms) + 1)


def run_round(
    group: Sequence[Timed], shuffler: Random, after_block: Callable[[Row], None] = lambda _: None
) -> None:
    """Time one block of each backend for each sequence of phases, in shuffled order.

    The timings are recorded only once the round is complete, so that rounds pair up.
    """
    taken: list[tuple[Timed, Samples]] = []
    for phases in dict.fromkeys(phases for backend in group for phases in backend.step_ms):
        backends = [backend for backend in group if phases in backend.step_ms]
        shuffler.shuffle(backends)
        for backend in backends:
            taken.append((backend, backend.block(phases)))
            after_block(backend.record.row)
    for backend, samples in taken:
        for phase, durations in samples.items():
            backend.record.rounds.setdefault(phase, []).append(durations)
