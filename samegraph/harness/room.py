"""How many workers fit in memory, and what they may do at once."""

from collections.abc import Sequence
from typing import Protocol

from samegraph.graph.model import Graph
from samegraph.limits import available_memory

_HEADROOM = 1.25
_CHECK_MEMORY = 2.5  # times that of the program alone


class Occupant(Protocol):
    peak_bytes: int
    card_memory: list[int] | None


def estimated_bytes(graph: Graph) -> int:
    """For a program that has not been built: a framework, and weights and activations thrice."""
    return 2**29 + 3 * 4 * (graph.parameter_count + graph.activation_count)


def fits_one_more(running: Sequence[Occupant]) -> bool:
    if not running:
        return True
    # Short of memory on the card, cuDNN would quietly choose slower algorithms for the latecomer.
    if running[-1].card_memory:
        free, total = running[-1].card_memory
        if free < _HEADROOM * (total - free) / len(running):
            return False
    return available_memory() >= _check_bytes(running)


def checks_at_once(members: Sequence[Occupant]) -> int:
    """Two where memory allows: much of a check is tracing, which uses one core."""
    on_a_card = any(member.card_memory for member in members)
    return 1 if on_a_card or available_memory() < 2 * _check_bytes(members) else 2


def _check_bytes(members: Sequence[Occupant]) -> float:
    return _CHECK_MEMORY * max(member.peak_bytes for member in members)
