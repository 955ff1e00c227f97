"""Carries out one plan: makes its model ready, and runs a cell for each mode."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from samegraph.config.identity import Identity
from samegraph.config.model_spec import OLDEST_TRANSFORMERS
from samegraph.config.run_config import Choice, Plan
from samegraph.datasets.labelled_data import LabelledData
from samegraph.datasets.loader import Loader
from samegraph.distributed.host import LOOPBACK, Host
from samegraph.environments.recipes import REFERENCE
from samegraph.errors import Failure, ModelFailure, Unsupported, UsageError
from samegraph.execution.context import Setting, engine_for, start_backend
from samegraph.execution.worker_pool import Spares
from samegraph.files.cache import fingerprint, scratch_folder
from samegraph.graph.model import Graph
from samegraph.graph.store import graph_digest, load_graph
from samegraph.ipc.launcher import Launcher
from samegraph.models.prepared_model import Subject, prepare
from samegraph.models.reference_client import ReferenceWorker
from samegraph.progress import Progress
from samegraph.results.records import Results, Row
from samegraph.system.devices import find_device
from samegraph.workloads.timing_cell import Cell
from samegraph.workloads.training_cell import CourseCell

_ONE_SAMPLE = (
    "A batch of {} is verified on copies of one sample, which cannot show samples being mixed up."
    " An even batch size can."
)

_ONE_BATCH = "One batch of {} is timed, without loading it; `train` times the loader too."

Keep = Callable[[str, list[Row], Identity, bool], None]
"""Takes a mode, its rows, the hashes of what was loaded, and whether it ran to its end."""


@dataclass(frozen=True)
class Ready:
    setting: Setting
    modes: list[str]
    """Of those that were wanted, the ones that the model has."""
    loader: Loader | None
    scratch: Path


class Run:
    def __init__(self, plan: Plan, results: Results, progress: Progress, logs: Path) -> None:
        self._plan, self._results, self._progress = plan, results, progress
        packages = plan.origin.packages()
        if plan.against:
            packages["reference"] += ("onnxruntime",)
        if plan.data and plan.origin.kind == "hub":
            packages["reference"] += (f"transformers>={OLDEST_TRANSFORMERS}",)
        self._new_launcher = partial(
            Launcher,
            plan.pythons,
            threads=plan.target.threads,
            logs=logs,
            packages=packages,
            is_timed=plan.timing is not None,
        )
        self._launcher = self._new_launcher(may_install=plan.may_install, progress=progress)
        self._reference = ReferenceWorker(plan.target, self._launcher, progress)

    def execute(
        self,
        wanted: list[str],
        shelf: Path,
        keep: Keep,
        address: str = LOOPBACK,
        others: Sequence[Host] = (),
    ) -> None:
        """`shelf` holds the latest evidence, which often serves the next batch size too.

        Replicas on `others` reach those here at this `address`.
        """
        if against := self._plan.against:
            from samegraph.workloads.against import compare  # slow to import

            with scratch_folder() as scratch, closing(self._reference) as reference:
                row, subject = compare(self._plan, against, reference, scratch)
                keep("infer", [row], subject.contents(), True)
            return
        self._announce_unsupported(wanted)
        with self.prepared(wanted, shelf) as ready:
            setting = ready.setting
            if others:
                setting = replace(setting, hosts=[Host(setting, address), *others])
            for mode in ready.modes:
                cell = (
                    CourseCell(setting, mode, ready.loader, ready.scratch)
                    if setting.plan.course and ready.loader
                    else Cell(setting, mode)
                )
                is_whole = False
                try:
                    cell.run()
                    is_whole = True
                finally:
                    keep(
                        mode,
                        cell.rows(),
                        _contents(ready.setting.subject, mode, ready.loader),
                        is_whole,
                    )
            if ready.modes != wanted:
                keep("train", [], {}, True)

    def _announce_unsupported(self, modes: list[str]) -> None:
        """Say which backends cannot run on this machine, before anything is downloaded."""
        plan, launcher = self._plan, self._launcher
        pairs = [(choice, mode) for mode in modes for choice in plan.choices_for(mode)]
        reasons: dict[str, None] = {}
        can_run = not pairs
        for choice, mode in pairs:
            try:
                launcher.check_support(engine_for(choice, mode, plan.device).framework, plan.device)
                can_run = True
            except Unsupported as error:
                reasons[f"{choice.label} is unsupported: {error}"] = None
        if not can_run and launcher.must_install(REFERENCE, find_device("cpu")):
            raise ModelFailure(f"no backend runs on {plan.device}. {'. '.join(reasons)}")
        for reason in reasons:
            self._progress.note(reason)

    def contents(self, mode: str) -> Identity:
        """Load the model and the data, and give the hashes that a cell of this mode would store."""
        with scratch_folder() as scratch, closing(self._reference) as reference:
            if against := self._plan.against:
                from samegraph.workloads.against import model_for  # slow to import

                return model_for(self._plan, against, reference, scratch).subject().contents()
            data = self._open_dataset()
            subject = prepare(self._plan, reference, scratch)
            with self._fed(data, subject, scratch) as loader:
                return _contents(subject, mode, loader)

    def release(self, choice: Choice, mode: str) -> str | None:
        """The version of the framework that this backend would run in, if it starts."""
        plan = self._plan
        try:
            settings = mode, plan.device, plan.target, plan.timeout
            started = start_backend(self._launcher, choice, *settings)
        except Failure:
            return None
        started.worker.close()
        return str(started.details["version"])

    @contextmanager
    def prepared(self, wanted: list[str], shelf: Path) -> Iterator[Ready]:
        reference = self._reference
        with (
            scratch_folder() as scratch,
            closing(reference),
            closing(Spares()) as spares,
            ExitStack() as later,
        ):
            data = self._open_dataset()
            plan = self._plan
            # When there is timing to come, imports are timed too.
            if plan.timing is None and plan.device.kind == "cpu" and len(plan.host_names) < 2:
                reference.meanwhile = partial(self._start_ahead, spares, wanted[0])
            subject = self._prepare(scratch)
            loader = later.enter_context(self._fed(data, subject, scratch))
            obstacle = _obstacle_to_training(plan, subject) if "train" in wanted else None
            modes = [mode for mode in wanted if mode == "infer" or not obstacle]
            checked = modes + ["infer"] * _is_tested(plan)
            evidence = _Evidence(subject, reference, checked, shelf, plan.replicas)
            setting = Setting(
                replace(plan, reproducers=plan.reproducers or self._launcher.logs),
                subject,
                lambda mode: evidence.folder(mode, setting.warn),
                partial(self._resized, subject),
                self._launcher,
                spares,
                self._progress,
                self._results,
            )
            for warning in subject.warnings + subject.training_warnings * ("train" in modes):
                setting.warn(
                    f"{plan.origin.name}: {warning}" if self._results.is_sweep else warning
                )
            if obstacle:
                setting.warn(f"Training is left out: {obstacle}.")
            if plan.gate == "afresh" and modes:
                setting.evidence(modes[0])
            reference.rest()
            yield Ready(setting, modes, loader, scratch)

    def _open_dataset(self) -> LabelledData | None:
        if self._plan.data is None:
            return None
        data = LabelledData(self._plan, self._reference)
        self._plan = data.plan
        return data

    @contextmanager
    def _fed(
        self, data: LabelledData | None, subject: Subject, scratch: Path
    ) -> Iterator[Loader | None]:
        if data is None:
            yield None
            return
        plan = self._plan
        data.map_labels(subject)
        loader = Loader(data, subject.graph, plan, self._launcher, self._progress, scratch)
        subjects = [subject, *filter(None, [subject.in_training])]
        for each in subjects:
            each.dataset = data.dataset.name
        subject.warnings = subject.warnings + data.dataset.warnings
        with closing(loader):
            if not plan.course:
                batch = loader.first_batch()
                for each in subjects:
                    each.feed(batch, scratch)
                subject.warnings.append(_ONE_BATCH.format(data.dataset.name))
                loader.close()
            yield loader

    def _prepare(self, scratch: Path) -> Subject:
        plan = self._plan
        if plan.origin.kind != "onnx" or plan.timing is None or plan.gate == "off":
            return prepare(plan, self._reference, scratch)
        # Reading a file takes one core, and once the backends start nothing else may run.
        with self._reference.starting(self._new_launcher(may_install=False, progress=Progress())):
            return prepare(plan, self._reference, scratch)

    def _start_ahead(self, spares: Spares, mode: str) -> None:
        plan, quiet = self._plan, self._new_launcher(may_install=False, progress=Progress())
        settings = mode, plan.device, plan.target, plan.timeout
        spares.start_ahead(
            {x.label: partial(start_backend, quiet, x, *settings) for x in plan.choices_for(mode)}
        )

    @contextmanager
    def _resized(self, original: Subject, batch_size: int) -> Iterator[Subject]:
        shapes = {
            name: (batch_size, *shape[1:])
            if name in ("", *original.shapes) and shape[0] == original.batch_size
            else shape
            for name, shape in self._plan.shapes.items()
        }
        with scratch_folder() as scratch:
            with closing(self._reference):
                plan = replace(self._plan, batch_size=batch_size, shapes=shapes)
                subject = prepare(plan, self._reference, scratch)
            yield subject


class _Evidence:
    def __init__(
        self,
        subject: Subject,
        reference: ReferenceWorker,
        modes: list[str],
        shelf: Path,
        replicas: int,
    ) -> None:
        self._subject, self._reference, self._modes, self._shelf = subject, reference, modes, shelf
        self._replicas = replicas
        self._folder: Path | None = None

    def folder(self, mode: str, warn: Callable[[str], None]) -> Path:
        if self._folder is None or not (self._folder / mode).exists():
            with closing(self._reference):
                self._folder = self._gathered(self._modes[self._modes.index(mode) :], warn)
        return self._folder / mode

    def _gathered(self, modes: list[str], warn: Callable[[str], None]) -> Path:
        subject, target = self._subject, self._reference.target
        path, _ = subject.for_mode(modes[0]).for_reference
        if _has_one_sample(load_graph(path)) and not _has_one_sample(subject.graph):
            warn(_ONE_SAMPLE.format(subject.batch_size))
        key = fingerprint(
            graph_digest(path),
            subject.identity,
            modes,
            target.seed,
            target.precision,
            self._replicas,
        )
        folder = self._shelf / key
        if subject.identity is None or not (folder / "whole").exists():
            shutil.rmtree(self._shelf, ignore_errors=True)
            folder.mkdir(parents=True)
            subject.gather_evidence(self._reference, modes, folder, self._replicas)
            (folder / "whole").touch()
        return folder


def _contents(subject: Subject, mode: str, loader: Loader | None) -> Identity:
    contents = subject.for_mode(mode).contents()
    if loader:
        contents["the data set"] = loader.dataset.name
        contents["the samples"] = loader.data.contents
        contents["test samples"] = loader.dataset.count([*loader.dataset.splits][-1])
    return contents


def _is_tested(plan: Plan) -> bool:
    """Whether a training run needs each backend's inference program too."""
    return bool(plan.course and plan.course.lessons and plan.course.eval_samples != 0)


def _has_one_sample(graph: Graph) -> bool:
    return all(graph.types[name].shape[:1] == (1,) for name in graph.model_inputs)


def _obstacle_to_training(plan: Plan, subject: Subject) -> str | None:
    graph = subject.for_mode("train").graph
    if subject.training_failure:
        obstacle = subject.training_failure
    elif subject.graph.opaque:
        obstacle = "it has no canonical graph"
    elif not graph.training:
        obstacle = "none of its outputs has a gradient"
    elif not graph.parameters and (plan.timing or plan.origin.is_module):
        obstacle = "it has no weights to train"
    else:
        return None
    if plan.modes == ("train",):
        raise UsageError(
            f"{plan.origin.name} cannot be trained: {subject.graph.opaque or obstacle}"
        )
    return obstacle
