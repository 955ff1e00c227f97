"""Makes one reply of those of a team's workers."""

from collections.abc import Callable
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from samegraph.results.measures import Score
from samegraph.training.scoring import joined
from samegraph.worker.timing.clock import Samples


def merged(method: str, arguments: dict[str, Any], replies: list[Any]) -> Any:
    if method == "learn":
        return _learnt(arguments["crc"], replies)
    return _MERGES[method](replies) if method in _MERGES else replies[0]


def _built(replies: list[dict[str, Any]]) -> dict[str, Any]:
    return replies[0] | {"peak_bytes": sum(reply["peak_bytes"] for reply in replies)}


def _memory(replies: list[dict[str, int | None]]) -> dict[str, int | None]:
    """Of all processes together."""
    columns = {name: [reply[name] for reply in replies] for name in replies[0]}
    return {k: None if None in x else sum(filter(None, x)) for k, x in columns.items()}


def _learnt(crc: int, replies: list[dict[str, Any]]) -> dict[str, Any]:
    scores = [Score(**reply["score"]) for reply in replies]
    # A process that waits for its batch holds the others up within their step.
    hungriest = max(scores, key=lambda score: score.data_seconds)
    compute = max(score.seconds for score in scores) - hungriest.data_seconds
    score = replace(joined(scores), compute_seconds=compute, data_seconds=hungriest.data_seconds)
    steps = zip(*(reply["losses"] for reply in replies), strict=True)
    return {
        "score": asdict(score),
        "losses": [float(f"{fmean(losses):.7g}") for losses in steps],
        "crc": (crc + sum(reply["crc"] - crc for reply in replies)) % 2**32,
    }


def _slowest_warm_up(replies: list[Any]) -> Any:
    return max(replies, key=lambda passes: passes[0][1])


def _slowest_block(replies: list[Samples]) -> Samples:
    """The slowest process sets the pace."""
    return max(replies, key=lambda samples: sum(map(sum, samples.values())))


_MERGES: dict[str, Callable[[list[Any]], Any]] = {
    "build": _built,
    "warm_up": _slowest_warm_up,
    "block": _slowest_block,
    "measure": _memory,
    "peak_memory": _memory,
    "allocator_peaks": lambda replies: [peak for peaks in replies for peak in peaks],
}
