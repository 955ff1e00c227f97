"""One backend in one mode: its worker, and the row that tells what became of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from samegraph.contracts import Target
from samegraph.devices import Device
from samegraph.errors import Failure
from samegraph.harness.plan import Choice, Plan
from samegraph.harness.room import estimated_bytes
from samegraph.harness.rows import new_row, settle
from samegraph.harness.spares import Spares
from samegraph.harness.subject import Subject
from samegraph.harness.verdicts import recall, remember, verdict_file
from samegraph.measuring.clock import Samples
from samegraph.measuring.ranking import Record
from samegraph.parity.evidence import Evidence
from samegraph.plugins import whole_code_digest
from samegraph.progress import Progress
from samegraph.results import Parity, Results
from samegraph.workers.interpreters import Launcher, Started
from samegraph.workers.process import Worker


@dataclass(frozen=True)
class Setting:
    """What the contenders of a run share."""

    plan: Plan
    subject: Subject
    evidence: Callable[[str], Path]
    """The folder with a mode's evidence, which is gathered when it is first asked for."""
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
    engine = choice.backend.engines[mode]
    return launcher.start(
        engine.framework,
        device,
        service,
        choice.label,
        timeout,
        converter=choice.backend.converter,
        runner=engine.runner,
        target=asdict(target),
    )


class Contender:
    def __init__(self, setting: Setting, choice: Choice, mode: str) -> None:
        self._setting, self._plan, self.choice = setting, setting.plan, choice
        self._engine = choice.backend.engines[mode]
        self._worker: Worker | None = None
        self.step_ms: dict[tuple[str, ...], float] = {}
        self.peak_bytes = 0
        self.card_memory: list[int] | None = None
        """The GPU's free and total bytes, once this worker had taken its share."""
        self.has_failed = self._is_abandoned = False
        self.row = new_row(setting.plan, setting.subject, choice.name, choice.label, mode)
        self.row.named = choice.named
        self.record = Record(self.row)

    @property
    def is_running(self) -> bool:
        return self._worker is not None

    @property
    def is_checked(self) -> bool:
        return self.row.parity != Parity()

    def start(self) -> None:
        """Start a worker, and build the program if it is to be timed."""
        with self._failure_into_row():
            self._details = self._start()
            if self._plan.timing:
                self._build()
            else:
                self.peak_bytes = estimated_bytes(self._setting.subject.graph)
            self._record_framework()

    def pending_check(self) -> Callable[[], None] | None:
        """What is left of the gate once the cache has been asked. It may run in another thread."""
        plan, row = self._plan, self.row
        if not self.is_running or plan.gate == "off" or self.is_checked:
            return None
        plugins = (self.choice.backend.converter, self._engine.runner)
        identity = self._setting.subject.identity
        build = (plugins, whole_code_digest(*plugins), self._details, identity)
        file = verdict_file(row.graph, row.mode, build, asdict(plan.device), asdict(plan.target))
        if plan.gate == "cached" and identity is not None and (remembered := recall(file)):
            row.parity = remembered
            return None
        return partial(self._check, self._setting.evidence(row.mode), file)

    def warm_up(self) -> None:
        if self.is_running:
            with self._failure_into_row():
                self.step_ms = {tuple(phases): step for phases, step in self._call("warm_up")}

    def abandon(self) -> None:
        """End the call that another thread is waiting in, without blaming the backend."""
        self._is_abandoned = True
        if worker := self._worker:
            worker.kill()

    def block(self, phases: tuple[str, ...]) -> Samples:
        samples: Samples = {}
        if self.is_running:
            with self._failure_into_row():
                samples = self._call("block", phases=phases, step_ms=self.step_ms[phases])
        return samples

    def finish(self) -> None:
        if self.is_running:
            with self._failure_into_row():
                self._call("finish")
        self.retire()

    def retire(self) -> None:
        """Close the worker, unless it can serve the next mode."""
        plan = self._plan
        later = plan.modes[plan.modes.index(self.row.mode) + 1 :]
        is_wanted = bool(later) and self.choice.backend.engines[later[0]] == self._engine
        # Frameworks keep a card's memory, and --repeats promises fresh workers.
        is_allowed = plan.device.kind == "cpu" and not (plan.timing and plan.timing.repeats > 1)
        if self.is_running and is_wanted and is_allowed and self.row.status == "ok":
            with self._failure_into_row():
                self._setting.spares.keep(self.row.label, self._started, self._call("unload"))
                self._worker = None
        self.close()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _start(self) -> dict[str, Any]:
        plan, row = self._plan, self.row
        self._say("starting")
        started = self._started = self._setting.spares.take(row.label) or start_backend(
            self._setting.launcher, self.choice, row.mode, plan.device, plan.target, plan.timeout
        )
        self._worker = started.worker
        for reason in started.passed_over:
            self._setting.warn(f"{row.label} ran in its cached environment, because {reason}")
        row.version, row.framework = started.details["version"], self._engine.framework.name
        details = dict(started.details)
        seconds = details.pop("import_seconds")
        if plan.timing:
            row.startup_seconds["import"] = seconds
        subject = self._setting.subject
        self._call("load", graph=str(subject.path), mode=row.mode, handle=asdict(subject.handle))
        return details

    def _build(self) -> None:
        self._say("converting")
        built = self._call("build")
        self.row.startup_seconds |= built["seconds"]
        self.row.data_format, self.row.missing_phases = built["data_format"], built["missing"]
        self.peak_bytes, self.card_memory = built["peak_bytes"], built["card_memory"]
        if built["caveat"]:
            self._setting.warn(f"{self.row.label} ({self.row.mode}): {built['caveat']}")

    def _check(self, evidence: Path, verdict: Path) -> None:
        self._say("checking parity")
        with self._failure_into_row():
            parity = Parity(**self._call("check", evidence=str(evidence)))
            settle(self.row, parity)
            remember(verdict, parity)
            if parity.part == "nodes" and (folder := self._plan.reproducers):
                from samegraph.parity.reproducer import save_reproducer  # slow to import

                graph = self._setting.subject.graph
                parity.reproducer = str(
                    save_reproducer(self.row, graph, Evidence(evidence), folder)
                )
            self._record_framework()

    def _record_framework(self) -> None:
        described = self._details | self._call("cuda_libraries")
        self._setting.results.environment["frameworks"][self.row.framework] = described

    def _say(self, doing: str) -> None:
        self._setting.progress.step(f"{self.row.label} ({self.row.mode}): {doing}")

    def _call(self, method: str, **arguments: Any) -> Any:
        assert self._worker is not None
        return self._worker.call(method, **arguments)

    @contextmanager
    def _failure_into_row(self) -> Iterator[None]:
        try:
            yield
        except Failure as error:
            self.close()
            if self._is_abandoned:
                return
            self.has_failed = True
            if self.row.status == "mismatch":  # the likely cause, and it names the node
                self.row.reason = f"{self.row.reason}; afterwards, {error}"
            else:
                self.row.status, self.row.reason = error.status, str(error)
