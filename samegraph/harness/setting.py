"""What the backends of a cell share, and how a worker is started for one of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path

from samegraph.contracts import Target
from samegraph.devices import Device
from samegraph.errors import Unsupported
from samegraph.harness.plan import Choice, Plan
from samegraph.harness.spares import Spares
from samegraph.harness.subject import Subject
from samegraph.progress import Progress
from samegraph.results import Results
from samegraph.workers.interpreters import Launcher, Started


@dataclass(frozen=True)
class Setting:
    plan: Plan
    subject: Subject
    evidence: Callable[[str], Path]
    """The folder with a mode's evidence, which is gathered when it is first asked for."""
    resized: Callable[[int], AbstractContextManager[Subject]]
    """The same model at another batch size."""
    launcher: Launcher
    spares: Spares
    progress: Progress
    results: Results

    def warn(self, warning: str) -> None:
        if warning not in self.results.warnings:
            self.results.warnings.append(warning)


def start_backend(
    launcher: Launcher,
    choice: Choice,
    mode: str,
    device: Device,
    target: Target,
    timeout: float,
    service: str = "workers.backend_service",
) -> Started:
    if mode not in choice.backend.engines:
        raise Unsupported(f"the {choice.name} backend only infers")
    if device.kind not in choice.backend.devices(mode):
        raise Unsupported(f"the {choice.name} backend does not run on {device.kind}")
    engine = choice.backend.engines[mode]
    return launcher.start(
        engine.framework,
        device,
        service,
        choice.label,
        timeout,
        allows_tf32=target.precision == "tf32",
        converter=choice.backend.converter,
        runner=engine.runner,
        target=asdict(target),
    )
