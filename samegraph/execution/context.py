"""What the backends of one run share, and how a worker is started for one of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samegraph.backends.definition import RunnerSpec
from samegraph.backends.engine_options import with_options
from samegraph.config.settings import Target
from samegraph.enums import Mode, Precision
from samegraph.errors import Unsupported
from samegraph.execution.worker_pool import WorkerPool
from samegraph.ipc.launcher import Launcher, StartedWorker
from samegraph.ipc.protocol import (
    BACKEND_SERVICE,
    GENERATION_SERVICE,
    BackendService,
    Details,
    ServiceModule,
)
from samegraph.models.prepared_model import PreparedModel
from samegraph.progress import Progress
from samegraph.results.records import RunResults
from samegraph.run_config import BackendSpec, RunConfig
from samegraph.system.devices import Device


@dataclass(frozen=True)
class RunContext:
    """A run's config and prepared model, with the means to start workers and to report."""

    config: RunConfig
    prepared: PreparedModel
    """The model's canonical graph at the chosen shapes, stored where workers can load it."""
    reference_data: Callable[[Mode], Path]
    """Gives the folder of a mode's inputs and expected results, generated on first use."""
    resized: Callable[[int], AbstractContextManager[PreparedModel]]
    """Prepares the same model at another batch size."""
    launcher: Launcher
    pool: WorkerPool
    progress: Progress
    results: RunResults


def runner_for(backend: BackendSpec, mode: Mode, device: Device) -> RunnerSpec:
    """The backend's runner for a mode. Raises `Unsupported` if it lacks the mode or the device."""
    if not (runner := backend.definition.runner(mode)):
        entry = with_options(backend.name, backend.given_options)
        lack = "does not generate" if mode == Mode.GENERATE else "only infers"
        raise Unsupported(f"the {entry} backend {lack}")
    if device.kind not in backend.definition.devices(mode):
        raise Unsupported(f"the {backend.name} backend does not run on {device.kind}")
    return runner


def start_backend(
    launcher: Launcher,
    backend: BackendSpec,
    mode: Mode,
    device: Device,
    target: Target,
    timeout: float,
    service: ServiceModule[Any] = BACKEND_SERVICE,
) -> StartedWorker[Any]:
    """Start a backend's worker, with `BackendService` or a service that extends it.

    A service is the set of methods that the parent can call in a worker. `target` holds the
    settings that the worker needs, such as the precision and the threads. The backend's engine
    options are added to it.
    """
    runner = runner_for(backend, mode, device)
    target = replace(target, engine_options=backend.engine_options(mode, device))

    def start(started: BackendService) -> Details:
        return started.start(backend.definition.converter, runner.plugin, target)

    tf32 = target.precision == Precision.TF32
    return launcher.start(runner.framework, device, service, start, backend.label, timeout, tf32)


def start_configured(
    launcher: Launcher,
    config: RunConfig,
    backend: BackendSpec,
    mode: Mode,
    service: ServiceModule[Any] = BACKEND_SERVICE,
) -> StartedWorker[Any]:
    """Start a backend's worker with the config's device, target and timeout.

    The mode `generate` has a service of its own, which includes those of timing and of memory.
    """
    if mode == Mode.GENERATE:
        service = GENERATION_SERVICE
    device, target = config.device, config.target
    return start_backend(launcher, backend, mode, device, target, config.timeout, service)
