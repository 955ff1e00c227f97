"""Workers that have finished one mode and wait for the next, so a framework is imported once."""

from samegraph.limits import available_memory
from samegraph.workers.interpreters import Started

_LARGEST_SHARE = 1 / 8  # of the free memory: a worker that held more may not have given it back


class Spares:
    def __init__(self) -> None:
        self._waiting: dict[str, Started] = {}

    def keep(self, label: str, started: Started, peak_bytes: int) -> None:
        if peak_bytes <= _LARGEST_SHARE * available_memory():
            self._waiting[label] = started
        else:
            started.worker.close()

    def take(self, label: str) -> Started | None:
        return self._waiting.pop(label, None)

    def close(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].worker.close()
