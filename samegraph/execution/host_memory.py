"""How many workers fit in the host's memory, and what they may do at once."""

from collections.abc import Sequence
from typing import Protocol

from samegraph.graph.model import Graph
from samegraph.system.limits import available_memory

_CHECK_MEMORY = 2.5  # times that of the program alone


class Occupant(Protocol):
    peak_bytes: int


def estimated_bytes(graph: Graph) -> int:
    """For a program that has not been built: a framework, and weights and activations thrice."""
    return 2**29 + 3 * 4 * (graph.parameter_count + graph.activation_count)


def fits_one_more(running: Sequence[Occupant]) -> bool:
    return not running or available_memory() >= _check_bytes(running)


def checks_at_once(sessions: Sequence[Occupant]) -> int:
    """Two where memory allows: much of a check is tracing, which uses one core."""
    return 1 if available_memory() < 2 * _check_bytes(sessions) else 2


def _check_bytes(sessions: Sequence[Occupant]) -> float:
    return _CHECK_MEMORY * max(session.peak_bytes for session in sessions)
