"""What the backends of a cell share, and how a worker is started for one of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samegraph.backends.catalogue import RunnerSpec
from samegraph.backends.contracts import Target
from samegraph.config.run_config import BackendSpec, RunConfig
from samegraph.errors import Unsupported
from samegraph.execution.worker_pool import WorkerPool
from samegraph.ipc.launcher import Launcher, StartedWorker
from samegraph.models.prepared_model import PreparedModel
from samegraph.progress import Progress
from samegraph.results.records import Results
from samegraph.system.devices import Device

if TYPE_CHECKING:
    from samegraph.distributed.host import Host


@dataclass(frozen=True)
class RunContext:
    config: RunConfig
    prepared: PreparedModel
    reference_data: Callable[[str], Path]
    """The folder with a mode's evidence, which is gathered when it is first asked for."""
    resized: Callable[[int], AbstractContextManager[PreparedModel]]
    """The same model at another batch size."""
    launcher: Launcher
    pool: WorkerPool
    progress: Progress
    results: Results
    hosts: Sequence["Host"] = ()
    """If replicas are spread over several. The first is this machine."""

    def warn(self, warning: str) -> None:
        if warning not in self.results.warnings:
            self.results.warnings.append(warning)


def engine_for(backend: BackendSpec, mode: str, device: Device) -> RunnerSpec:
    """Raises `Unsupported` if the backend lacks this mode or this kind of device."""
    if mode not in backend.definition.runners:
        raise Unsupported(f"the {backend.name} backend only infers")
    if device.kind not in backend.definition.devices(mode):
        raise Unsupported(f"the {backend.name} backend does not run on {device.kind}")
    return backend.definition.runners[mode]


def start_backend(
    launcher: Launcher,
    backend: BackendSpec,
    mode: str,
    device: Device,
    target: Target,
    timeout: float,
    service: str = "worker.backend_service",
    log_name: str | None = None,
    **further: Any,
) -> StartedWorker:
    engine = engine_for(backend, mode, device)
    return launcher.start(
        engine.framework,
        device,
        service,
        log_name or backend.label,
        timeout,
        allows_tf32=target.precision == "tf32",
        converter=backend.definition.converter,
        runner=engine.plugin,
        target=asdict(target),
        **further,
    )
