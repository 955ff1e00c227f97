"""The parent's handle on the reference's worker, which it starts only once it is needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from threading import Thread
from typing import Any

from samegraph.backends.contracts import Target
from samegraph.config.optimizers import Optimizer
from samegraph.environments.recipes import REFERENCE
from samegraph.errors import BadModel, BadSource, Failure, ModelFailure
from samegraph.ipc.launcher import Launcher, StartedWorker
from samegraph.progress import Progress
from samegraph.system.devices import find_device

_TIMEOUT = 3600.0  # not the user's: that is set with a backend's step in mind


def start_reference(launcher: Launcher, target: Target) -> StartedWorker:
    service = "reference_worker.service"
    on_cpu = asdict(Target("cpu", target.threads, seed=target.seed, optimizer=Optimizer("none")))
    return launcher.start(
        REFERENCE, find_device("cpu"), service, "reference", _TIMEOUT, target=on_cpu
    )


class ReferenceClient:
    def __init__(self, target: Target, launcher: Launcher, progress: Progress) -> None:
        self.target, self.progress, self._launcher = target, progress, launcher
        self._started: StartedWorker | None = None
        self._starter: Thread | None = None
        self._has_worked = False
        self.meanwhile: Callable[[], None] = lambda: None
        """Called before each piece of work, for what can be done beside it."""

    @contextmanager
    def starting(self, launcher: Launcher) -> Iterator[None]:
        """Import PyTorch beside other work. A failure is left for the first call to explain."""

        def start() -> None:
            with suppress(Failure):
                self._started = start_reference(launcher, self.target)

        self._starter = Thread(target=start, daemon=True)
        self._starter.start()
        try:
            yield
        finally:
            self._starter.join()

    def releases(self, packages: Sequence[str]) -> list[str]:
        """Their versions in its Python, which is not started for this."""
        return self._launcher.releases(REFERENCE, packages)

    def rest(self) -> None:
        """Close a worker that has worked, and so may hold much memory."""
        if self._has_worked:
            self.close()

    def call(self, doing: str | None, method: str, **arguments: Any) -> Any:
        """`doing` is shown as progress, and names the work if it fails."""
        self.meanwhile()
        if self._starter:
            self._starter.join()
        self._has_worked = True
        try:
            self._started = self._started or start_reference(self._launcher, self.target)
            if doing:
                self.progress.step(doing)
            return self._started.worker.call(method, **arguments)
        except Failure as error:
            kind = BadModel if isinstance(error, BadSource) else ModelFailure
            doing = doing or method
            raise kind(f"{doing[0].lower()}{doing[1:]} failed: {error}") from error

    def close(self) -> None:
        """A later call starts another."""
        if self._started is not None:
            self._started.worker.close()
            self._started = None
