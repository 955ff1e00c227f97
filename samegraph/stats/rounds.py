"""Interleaves the backends, so that a noisy machine slows them all alike."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Protocol

from samegraph.results.records import Row
from samegraph.stats.ranking import TimingRecord

BLOCK_MS = 100.0
"""The least time for which one backend is timed before the next takes its turn."""
Samples = dict[str, list[float]]
"""Milliseconds by phase."""


_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 24
_FAST_MS = 50
_BUDGET_MS_PER_PASS = 9_000
_LATENCY_SAMPLES, _LATENCY_BUDGET_MS = 400, 3_000  # for each backend; p99 takes 368


class Timed(Protocol):
    record: TimingRecord
    step_ms: dict[tuple[str, ...], float]
    """Roughly what one call takes, for each run of phases that is timed together."""

    def block(self, phases: tuple[str, ...]) -> Samples:
        """Nothing, if the backend has failed."""


def default_rounds(group: Sequence[Timed]) -> int:
    """Fixed beforehand: stopping once an interval looks narrow would make it dishonest."""
    round_ms = sum(_block_ms(step) for member in group for step in member.step_ms.values())
    if all(step < _FAST_MS for member in group for step in member.step_ms.values()):
        return _MOST_ROUNDS
    budget_ms = _BUDGET_MS_PER_PASS * max(len(member.step_ms) for member in group)
    return max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(budget_ms / round_ms)))


def calls_per_block(samples: int | None, rounds: int, step_ms: float) -> int:
    """For percentiles: the `samples` asked for, or else enough for p99 if that is quick."""
    return math.ceil((samples or min(_LATENCY_SAMPLES, _LATENCY_BUDGET_MS / step_ms)) / rounds)


def _block_ms(step_ms: float) -> float:
    return step_ms if step_ms >= BLOCK_MS else step_ms * (math.ceil(BLOCK_MS / step_ms) + 1)


def run_round(
    group: Sequence[Timed],
    shuffler: random.Random,
    after_block: Callable[[Row], None] = lambda _: None,
) -> None:
    """One block per backend and pass. It is recorded only once whole, so that rounds pair up."""
    taken: list[tuple[Timed, Samples]] = []
    for phases in dict.fromkeys(phases for member in group for phases in member.step_ms):
        members = [member for member in group if phases in member.step_ms]
        shuffler.shuffle(members)
        for member in members:
            taken.append((member, member.block(phases)))
            after_block(member.record.row)
    for member, samples in taken:
        for phase, durations in samples.items():
            member.record.rounds.setdefault(phase, []).append(durations)
