"""The parent's handle on the reference's worker, which it starts only once it is needed.

The reference evaluates the model in float64, and the parity gate compares each backend with it.
Its worker also loads and exports PyTorch modules.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import Event, Thread
from typing import Any, cast

from samegraph.backends.catalogue import REFERENCE
from samegraph.config.optimizers import Optimizer
from samegraph.config.settings import Target
from samegraph.errors import BadModel, BadSource, Failure, ModelFailure
from samegraph.ipc.launcher import Launcher, StartedWorker
from samegraph.ipc.messages import Proxy, Request
from samegraph.ipc.protocol import Details
from samegraph.ipc.reference_protocol import REFERENCE_SERVICE, ReferenceService
from samegraph.progress import Progress
from samegraph.system.devices import find_device

# The reference has its own limit, since --timeout is meant for requests to a backend.
_TIMEOUT = 3600.0


def start_reference(
    launcher: Launcher, target: Target, on_spawn: Callable[[], None] = lambda: None
) -> StartedWorker[ReferenceService]:
    """Start the reference's worker on the CPU. `on_spawn` is called before it imports PyTorch."""
    on_cpu = Target("cpu", target.threads, seed=target.seed, optimizer=Optimizer("none"))

    def start(service: ReferenceService) -> Details:
        on_spawn()
        return service.start(on_cpu)

    cpu = find_device("cpu")
    return launcher.start(REFERENCE, cpu, REFERENCE_SERVICE, start, "reference", _TIMEOUT)


class ReferenceClient:
    """Calls the reference's worker, and starts it on the first call."""

    def __init__(self, target: Target, launcher: Launcher, progress: Progress) -> None:
        self.target, self.progress, self._launcher = target, progress, launcher
        self._started: StartedWorker[ReferenceService] | None = None
        self._starter: Thread | None = None
        self._has_worked = False
        self.before_call: Callable[[], None] = lambda: None
        """A hook that runs before each call, to start work that can overlap with it."""

    def start_in_background(self, launcher: Launcher) -> None:
        """Start the worker without waiting for it. The first call reports any failure."""
        is_spawned = Event()

        def start() -> None:
            try:
                with suppress(Failure):
                    self._started = start_reference(launcher, self.target, is_spawned.set)
            finally:
                is_spawned.set()

        self._starter = Thread(target=start, daemon=True)
        self._starter.start()
        # Wait, since the caller's import of onnx holds the interpreter lock and would delay it.
        is_spawned.wait()

    def releases(self, packages: Sequence[str]) -> list[str]:
        """The versions of these packages in the reference's Python, without starting a worker."""
        return self._launcher.releases(REFERENCE, packages)

    def close_if_used(self) -> None:
        """Close the worker if it has served a call, since it may then hold much memory."""
        if self._has_worked:
            self.close()

    def rpc(self, doing: str | None = None) -> ReferenceService:
        """A proxy for the service. `doing` is shown as progress, and names a call that fails."""
        return cast(ReferenceService, Proxy(partial(self._call, doing)))

    def _call(self, doing: str | None, request: Request) -> Any:
        self.before_call()
        # Wait for a start in the background, so as not to start a second worker.
        if self._starter:
            self._starter.join()
        self._has_worked = True
        try:
            self._started = self._started or start_reference(self._launcher, self.target)
            if doing:
                self.progress.step(doing)
            return self._started.worker.call(request)
        except Failure as error:
            # `BadSource` is how a worker says that the user's model is at fault.
            kind = BadModel if isinstance(error, BadSource) else ModelFailure
            doing = doing or request.method
            raise kind(f"{doing[0].lower()}{doing[1:]} failed: {error}") from error

    def close(self) -> None:
        """Stop the worker. A later call starts another."""
        if self._starter and self._starter.is_alive():  # Ctrl-C may have come before it was started
            self._starter.join()
        if self._started is not None:
            self._started.worker.close()
            self._started = None
