"""Carries out one plan: makes its model ready, and runs a cell for each mode."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from samegraph.config.identity import Identity
from samegraph.config.model_spec import OLDEST_TRANSFORMERS
from samegraph.config.run_config import BackendSpec, RunConfig
from samegraph.datasets.labelled_data import LabelledData
from samegraph.datasets.loader import Loader
from samegraph.distributed.host import LOOPBACK, Host
from samegraph.environments.recipes import REFERENCE
from samegraph.errors import Failure, ModelFailure, Unsupported, UsageError
from samegraph.execution.context import RunContext, engine_for, start_backend
from samegraph.execution.worker_pool import WorkerPool
from samegraph.files.cache import fingerprint, scratch_folder
from samegraph.graph.model import Graph
from samegraph.graph.store import graph_digest, load_graph
from samegraph.ipc.launcher import Launcher
from samegraph.models.prepared_model import PreparedModel, prepare
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from samegraph.results.records import Results, Row
from samegraph.system.devices import find_device
from samegraph.workloads.timing_cell import TimingCell
from samegraph.workloads.training_cell import TrainingCell

_ONE_SAMPLE = (
    "A batch of {} is verified on copies of one sample, which cannot show samples being mixed up."
    " An even batch size can."
)

_ONE_BATCH = "One batch of {} is timed, without loading it; `train` times the loader too."

Keep = Callable[[str, list[Row], Identity, bool], None]
"""Takes a mode, its rows, the hashes of what was loaded, and whether it ran to its end."""


@dataclass(frozen=True)
class PreparedRun:
    context: RunContext
    modes: list[str]
    """Of those that were wanted, the ones that the model has."""
    loader: Loader | None
    scratch: Path


class Run:
    def __init__(self, config: RunConfig, results: Results, progress: Progress, logs: Path) -> None:
        self._config, self._results, self._progress = config, results, progress
        packages = config.model.packages()
        if config.against:
            packages["reference"] += ("onnxruntime",)
        if config.data and config.model.kind == "hub":
            packages["reference"] += (f"transformers>={OLDEST_TRANSFORMERS}",)
        self._new_launcher = partial(
            Launcher,
            config.pythons,
            threads=config.target.threads,
            logs=logs,
            packages=packages,
            is_timed=config.timing is not None,
        )
        self._launcher = self._new_launcher(may_install=config.may_install, progress=progress)
        self._reference = ReferenceClient(config.target, self._launcher, progress)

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
        if against := self._config.against:
            from samegraph.workloads.against import compare  # slow to import

            with scratch_folder() as scratch, closing(self._reference) as reference:
                row, prepared = compare(self._config, against, reference, scratch)
                keep("infer", [row], prepared.contents(), True)
            return
        self._announce_unsupported(wanted)
        with self.prepared(wanted, shelf) as ready:
            context = ready.context
            if others:
                context = replace(context, hosts=[Host(context, address), *others])
            for mode in ready.modes:
                cell = (
                    TrainingCell(context, mode, ready.loader, ready.scratch)
                    if context.config.course and ready.loader
                    else TimingCell(context, mode)
                )
                is_whole = False
                try:
                    cell.run()
                    is_whole = True
                finally:
                    keep(
                        mode,
                        cell.rows(),
                        _contents(ready.context.prepared, mode, ready.loader),
                        is_whole,
                    )
            if ready.modes != wanted:
                keep("train", [], {}, True)

    def _announce_unsupported(self, modes: list[str]) -> None:
        """Say which backends cannot run on this machine, before anything is downloaded."""
        config, launcher = self._config, self._launcher
        pairs = [(backend, mode) for mode in modes for backend in config.backends_for(mode)]
        reasons: dict[str, None] = {}
        can_run = not pairs
        for backend, mode in pairs:
            try:
                launcher.check_support(
                    engine_for(backend, mode, config.device).framework, config.device
                )
                can_run = True
            except Unsupported as error:
                reasons[f"{backend.label} is unsupported: {error}"] = None
        if not can_run and launcher.must_install(REFERENCE, find_device("cpu")):
            raise ModelFailure(f"no backend runs on {config.device}. {'. '.join(reasons)}")
        for reason in reasons:
            self._progress.note(reason)

    def contents(self, mode: str) -> Identity:
        """Load the model and the data, and give the hashes that a cell of this mode would store."""
        with scratch_folder() as scratch, closing(self._reference) as reference:
            if against := self._config.against:
                from samegraph.workloads.against import model_for  # slow to import

                return model_for(self._config, against, reference, scratch).prepared().contents()
            data = self._open_dataset()
            prepared = prepare(self._config, reference, scratch)
            with self._fed(data, prepared, scratch) as loader:
                return _contents(prepared, mode, loader)

    def release(self, backend: BackendSpec, mode: str) -> str | None:
        """The version of the framework that this backend would run in, if it starts."""
        config = self._config
        try:
            settings = mode, config.device, config.target, config.timeout
            started = start_backend(self._launcher, backend, *settings)
        except Failure:
            return None
        started.worker.close()
        return str(started.details["version"])

    @contextmanager
    def prepared(self, wanted: list[str], shelf: Path) -> Iterator[PreparedRun]:
        reference = self._reference
        with (
            scratch_folder() as scratch,
            closing(reference),
            closing(WorkerPool()) as pool,
            ExitStack() as later,
        ):
            data = self._open_dataset()
            config = self._config
            # When there is timing to come, imports are timed too.
            if config.timing is None and config.device.kind == "cpu" and len(config.host_names) < 2:
                reference.meanwhile = partial(self._start_ahead, pool, wanted[0])
            prepared = self._prepare(scratch)
            loader = later.enter_context(self._fed(data, prepared, scratch))
            obstacle = _obstacle_to_training(config, prepared) if "train" in wanted else None
            modes = [mode for mode in wanted if mode == "infer" or not obstacle]
            checked = modes + ["infer"] * _is_tested(config)
            reference_data = _ReferenceDataCache(
                prepared, reference, checked, shelf, config.replicas
            )
            context = RunContext(
                replace(config, reproducers=config.reproducers or self._launcher.logs),
                prepared,
                lambda mode: reference_data.folder(mode, context.warn),
                partial(self._resized, prepared),
                self._launcher,
                pool,
                self._progress,
                self._results,
            )
            for warning in prepared.warnings + prepared.training_warnings * ("train" in modes):
                context.warn(
                    f"{config.model.name}: {warning}" if self._results.is_sweep else warning
                )
            if obstacle:
                context.warn(f"Training is left out: {obstacle}.")
            if config.gate == "afresh" and modes:
                context.reference_data(modes[0])
            reference.rest()
            yield PreparedRun(context, modes, loader, scratch)

    def _open_dataset(self) -> LabelledData | None:
        if self._config.data is None:
            return None
        data = LabelledData(self._config, self._reference)
        self._config = data.config
        return data

    @contextmanager
    def _fed(
        self, data: LabelledData | None, prepared: PreparedModel, scratch: Path
    ) -> Iterator[Loader | None]:
        if data is None:
            yield None
            return
        config = self._config
        data.map_labels(prepared)
        loader = Loader(data, prepared.graph, config, self._launcher, self._progress, scratch)
        subjects = [prepared, *filter(None, [prepared.in_training])]
        for each in subjects:
            each.dataset = data.dataset.name
        prepared.warnings = prepared.warnings + data.dataset.warnings
        with closing(loader):
            if not config.course:
                batch = loader.first_batch()
                for each in subjects:
                    each.feed(batch, scratch)
                prepared.warnings.append(_ONE_BATCH.format(data.dataset.name))
                loader.close()
            yield loader

    def _prepare(self, scratch: Path) -> PreparedModel:
        config = self._config
        if config.model.kind != "onnx" or config.timing is None or config.gate == "off":
            return prepare(config, self._reference, scratch)
        # Reading a file takes one core, and once the backends start nothing else may run.
        with self._reference.starting(self._new_launcher(may_install=False, progress=Progress())):
            return prepare(config, self._reference, scratch)

    def _start_ahead(self, pool: WorkerPool, mode: str) -> None:
        config, quiet = self._config, self._new_launcher(may_install=False, progress=Progress())
        settings = mode, config.device, config.target, config.timeout
        pool.start_ahead(
            {
                x.label: partial(start_backend, quiet, x, *settings)
                for x in config.backends_for(mode)
            }
        )

    @contextmanager
    def _resized(self, original: PreparedModel, batch_size: int) -> Iterator[PreparedModel]:
        shapes = {
            name: (batch_size, *shape[1:])
            if name in ("", *original.shapes) and shape[0] == original.batch_size
            else shape
            for name, shape in self._config.shapes.items()
        }
        with scratch_folder() as scratch:
            with closing(self._reference):
                config = replace(self._config, batch_size=batch_size, shapes=shapes)
                prepared = prepare(config, self._reference, scratch)
            yield prepared


class _ReferenceDataCache:
    def __init__(
        self,
        prepared: PreparedModel,
        reference: ReferenceClient,
        modes: list[str],
        shelf: Path,
        replicas: int,
    ) -> None:
        self._prepared, self._reference, self._modes, self._shelf = (
            prepared,
            reference,
            modes,
            shelf,
        )
        self._replicas = replicas
        self._folder: Path | None = None

    def folder(self, mode: str, warn: Callable[[str], None]) -> Path:
        if self._folder is None or not (self._folder / mode).exists():
            with closing(self._reference):
                self._folder = self._gathered(self._modes[self._modes.index(mode) :], warn)
        return self._folder / mode

    def _gathered(self, modes: list[str], warn: Callable[[str], None]) -> Path:
        prepared, target = self._prepared, self._reference.target
        path, _ = prepared.for_mode(modes[0]).for_reference
        if _has_one_sample(load_graph(path)) and not _has_one_sample(prepared.graph):
            warn(_ONE_SAMPLE.format(prepared.batch_size))
        key = fingerprint(
            graph_digest(path),
            prepared.identity,
            modes,
            target.seed,
            target.precision,
            self._replicas,
        )
        folder = self._shelf / key
        if prepared.identity is None or not (folder / "whole").exists():
            shutil.rmtree(self._shelf, ignore_errors=True)
            folder.mkdir(parents=True)
            prepared.generate_reference_data(self._reference, modes, folder, self._replicas)
            (folder / "whole").touch()
        return folder


def _contents(prepared: PreparedModel, mode: str, loader: Loader | None) -> Identity:
    contents = prepared.for_mode(mode).contents()
    if loader:
        contents["the data set"] = loader.dataset.name
        contents["the samples"] = loader.data.contents
        contents["test samples"] = loader.dataset.count([*loader.dataset.splits][-1])
    return contents


def _is_tested(config: RunConfig) -> bool:
    """Whether a training run needs each backend's inference program too."""
    return bool(config.course and config.course.hyperparameters and config.course.eval_samples != 0)


def _has_one_sample(graph: Graph) -> bool:
    return all(graph.types[name].shape[:1] == (1,) for name in graph.model_inputs)


def _obstacle_to_training(config: RunConfig, prepared: PreparedModel) -> str | None:
    graph = prepared.for_mode("train").graph
    if prepared.training_failure:
        obstacle = prepared.training_failure
    elif prepared.graph.unsupported_reason:
        obstacle = "it has no canonical graph"
    elif not graph.training:
        obstacle = "none of its outputs has a gradient"
    elif not graph.parameters and (config.timing or config.model.is_module):
        obstacle = "it has no weights to train"
    else:
        return None
    if config.modes == ("train",):
        raise UsageError(
            f"{config.model.name} cannot be trained: {prepared.graph.unsupported_reason or obstacle}"
        )
    return obstacle
