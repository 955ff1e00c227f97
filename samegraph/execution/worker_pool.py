"""Keeps idle workers, so that a framework is imported only once, or in the background."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import Event, Semaphore, Thread
from typing import Any

from samegraph.errors import Failure
from samegraph.ipc.launcher import StartedWorker
from samegraph.system.limits import available_memory, usable_cores

_JOIN_SECONDS = 15
# Start workers ahead only if there is this much free memory for each.
_BYTES_PER_WORKER = 2**30
# Close a worker whose peak exceeded this share of the free memory, since it may still hold that
# much.
_LARGEST_SHARE = 1 / 6


class WorkerPool:
    """Workers that are started ahead or kept for the next mode, by their backend's label."""

    def __init__(self) -> None:
        self._waiting: dict[str, StartedWorker[Any]] = {}
        self._starters: list[Thread] = []
        self._is_closing = Event()

    def start_ahead(self, starts: Mapping[str, Callable[[], StartedWorker[Any]]]) -> None:
        """Start workers in the background. One that fails is left for its session to retry."""
        if self._starters or available_memory() < _BYTES_PER_WORKER * len(starts):
            return
        cores = Semaphore(usable_cores())

        def start(label: str) -> None:
            with cores, suppress(Failure):
                if not self._is_closing.is_set():
                    self._waiting[label] = starts[label]()

        self._starters = [Thread(target=start, args=[label], daemon=True) for label in starts]
        for starter in self._starters:
            starter.start()

    def keep(self, label: str, started: StartedWorker[Any], peak_bytes: int) -> None:
        """Keep a worker for the next mode, or close it if it has held too much memory."""
        if peak_bytes <= _LARGEST_SHARE * available_memory():
            self._waiting[label] = started
        else:
            started.worker.close()

    def take(self, label: str) -> StartedWorker[Any] | None:
        """Remove and return this backend's worker, if any, once background starts are over."""
        for starter in self._starters:
            starter.join()
        return self._waiting.pop(label, None)

    def close(self) -> None:
        """End all the waiting workers."""
        self._is_closing.set()
        for starter in self._starters:
            if starter.is_alive():  # Ctrl-C may have come before it was started
                starter.join(_JOIN_SECONDS)
        while self._waiting:
            self._waiting.popitem()[1].worker.close()
