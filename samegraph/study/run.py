"""Prepares the model of one `RunConfig`, and runs a cell for each mode.

To prepare a model is to build its canonical graph at the chosen shapes and store it on disk.
Reference data are the inputs and expected results that the parity gate checks backends on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from samegraph.backends.catalogue import REFERENCE
from samegraph.config.identity import Identity
from samegraph.config.model_spec import OLDEST_TRANSFORMERS
from samegraph.datasets.labelled_data import LabelledData
from samegraph.datasets.loader import Loader
from samegraph.distributed.host import LOOPBACK, Host
from samegraph.enums import Mode, Precision
from samegraph.errors import Failure, ModelFailure, Unsupported, UsageError
from samegraph.execution.context import RunContext, runner_for, start_configured
from samegraph.execution.program_cache import has_cached_verdicts
from samegraph.execution.worker_pool import WorkerPool
from samegraph.files.cache import scratch_folder
from samegraph.ipc.launcher import Launcher
from samegraph.measurements.measurement import Stage
from samegraph.measurements.registry import requested_measurements
from samegraph.models.preparation import prepare
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_cache import ReferenceDataCache
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from samegraph.results.records import Row, RunResults
from samegraph.run_config import BackendSpec, RunConfig
from samegraph.system.devices import find_device
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.registry import WORKLOADS

_ONE_BATCH = "One batch of {} is timed, without loading it; `train` times the loader too."

Keep = Callable[[Mode, list[Row], Identity, bool], None]
"""A callback that stores a cell: `keep(mode, rows, hashes of model and data, is_complete)`."""


class Run:
    """Carries out one `RunConfig`."""

    def __init__(
        self, config: RunConfig, results: RunResults, progress: Progress, logs: Path
    ) -> None:
        self._config, self._results, self._progress = config, results, progress
        # The extra packages to install, by the name of the environment that needs them.
        packages = config.model.packages()
        if config.against or config.settings.precision == Precision.INT8:
            packages["reference"] += ("onnxruntime",)
        if config.has_text_inputs:
            packages["reference"] += ("tokenizers", "huggingface_hub")
        if config.data and config.model.kind == "hub":
            packages["reference"] += (f"transformers>={OLDEST_TRANSFORMERS}",)
        threads = config.target.threads
        self._launcher = Launcher(
            config.pythons, config.may_install, threads, logs, progress, packages, config.is_timed
        )
        self._reference = ReferenceClient(config.target, self._launcher, progress)

    def execute(
        self,
        wanted: list[Mode],
        reference_folder: Path,
        keep: Keep,
        address: str = LOOPBACK,
        others: Sequence[Host] = (),
    ) -> None:
        """Run a cell for each mode, and pass its rows to `keep`.

        `reference_folder` caches reference data between runs. `others` are the other hosts of the
        replicas, and `address` is where they reach this host.
        """
        if against := self._config.against:
            from samegraph.workloads.cells.against import compare  # slow to import

            with scratch_folder() as scratch, closing(self._reference) as reference:
                row, prepared = compare(self._config, against, reference, scratch)
                keep(Mode.INFER, [row], prepared.hashes(), True)
            return
        self._announce_unsupported(wanted)
        with self.prepared(wanted, reference_folder) as run:
            if others:
                run = replace(run, hosts=[Host(run.context, address), *others])
            for mode in run.modes:
                cell = WORKLOADS[self._config.command].new_cell(run, mode)
                is_complete = False
                try:
                    cell.run()
                    is_complete = True
                finally:
                    rows = cell.rows()
                    keep(mode, rows, _hashes(run.context.prepared, mode, run.loader), is_complete)
            if run.modes != wanted:
                # The model cannot be trained: mark that cell as finished, with no rows or hashes.
                keep(Mode.TRAIN, [], {}, True)

    def _announce_unsupported(self, modes: list[Mode]) -> None:
        """Say which backends cannot run on this machine, before anything is downloaded."""
        config, launcher = self._config, self._launcher
        pairs = [(backend, mode) for mode in modes for backend in config.backends_for(mode)]
        reasons: dict[str, None] = {}
        can_run = not pairs
        for backend, mode in pairs:
            try:
                runner = runner_for(backend, mode, config.device)
                launcher.check_support(runner.framework, config.device)
                can_run = True
            except Unsupported as error:
                reasons[f"{backend.label} is unsupported: {error}"] = None
        # Stop rather than install the reference for nothing. If it needs no install, go on, so
        # that each backend gets a row with its reason.
        if not can_run and launcher.must_install(REFERENCE, find_device("cpu")):
            raise ModelFailure(f"no backend runs on {config.device}. {'. '.join(reasons)}")
        for reason in reasons:
            self._progress.note(reason)

    def hashes(self, mode: Mode) -> Identity:
        """Return the hashes of the model and data that a cell would store. It loads both."""
        with scratch_folder() as scratch, closing(self._reference) as reference:
            if against := self._config.against:
                from samegraph.workloads.cells.against import model_for

                return model_for(self._config, against, reference, scratch).prepared().hashes()
            data = self._open_dataset()
            prepared = prepare(self._config, reference, scratch)
            with self._with_data(data, prepared, scratch) as loader:
                return _hashes(self._in_precision(prepared, loader, scratch), mode, loader)

    def framework_version(self, backend: BackendSpec, mode: Mode) -> str | None:
        """The version of the framework that this backend would run in, if it starts."""
        try:
            started = start_configured(self._launcher, self._config, backend, mode)
        except Failure:
            return None
        started.worker.close()
        return str(started.details["version"])

    @contextmanager
    def prepared(self, wanted: list[Mode], reference_folder: Path) -> Iterator[PreparedRun]:
        """Prepare the model and the data. Their files and workers last until the `with` ends."""
        reference, results = self._reference, self._results
        with scratch_folder() as scratch, closing(reference), ExitStack() as opened:
            pool = opened.enter_context(closing(WorkerPool()))
            data = self._open_dataset()
            config = self._config
            prepared = self._prepare(scratch, partial(self._start_ahead, pool, wanted[0]))
            loader = opened.enter_context(self._with_data(data, prepared, scratch))
            prepared = self._in_precision(prepared, loader, scratch)
            obstacle = _obstacle_to_training(config, prepared) if Mode.TRAIN in wanted else None
            modes = [mode for mode in wanted if mode != Mode.TRAIN or not obstacle]
            # `train` measures test accuracy with each backend's inference program, so that
            # program needs reference data too.
            evaluates = config.hyperparameters and config.eval_samples != 0
            checked = [*modes, Mode.INFER] if evaluates else modes
            replicas = config.settings.replicas
            cache = ReferenceDataCache(
                prepared, reference, checked, replicas, reference_folder, results.warn
            )
            context = RunContext(
                replace(config, reproducers=config.reproducers or self._launcher.logs),
                prepared,
                cache.folder,
                partial(self._resized, prepared),
                self._launcher,
                pool,
                self._progress,
                results,
            )
            of_training = prepared.training_warnings if Mode.TRAIN in modes else []
            for warning in prepared.warnings + of_training:
                results.warn(f"{config.model.name}: {warning}" if results.is_sweep else warning)
            if obstacle:
                results.warn(f"Training is left out: {obstacle}.")
            if config.reverify and modes:
                # No cached verdict will be used, so generate the reference data now.
                cache.folder(modes[0])
            # Free the reference's memory for the backends. An unused worker is kept for the gate.
            reference.close_if_used()
            yield PreparedRun(context, modes, loader, scratch)

    def _in_precision(
        self, prepared: PreparedModel, loader: Loader | None, scratch: Path
    ) -> PreparedModel:
        """The model's quantised variant under `--precision int8`, and else the model itself."""
        if self._config.settings.precision != Precision.INT8:
            return prepared
        from samegraph.datasets.calibration import quantised  # slow to import

        return quantised(self._config, prepared, loader, self._reference, scratch)

    def _open_dataset(self) -> LabelledData | None:
        """Open the data set, if any, and adopt its config, which may have other classes."""
        if self._config.data is None:
            return None
        data = LabelledData(self._config, self._reference)
        self._config = data.config
        return data

    @contextmanager
    def _with_data(
        self, data: LabelledData | None, prepared: PreparedModel, scratch: Path
    ) -> Iterator[Loader | None]:
        """Open the loader, if there is a data set.

        `train` and `evaluate` stream the whole set. Other commands use its first batch as input.
        """
        if data is None:
            yield None
            return
        data.map_labels(prepared)
        loader = Loader(data, prepared.graph, self._launcher, scratch)
        # `in_training` is a separate model for training, which only some modules need.
        variants = [prepared, *filter(None, [prepared.in_training])]
        for each in variants:
            each.dataset = data.dataset.name
        prepared.warnings = prepared.warnings + data.dataset.warnings
        with closing(loader):
            if not self._config.streams_data:
                batch = loader.first_batch()
                for each in variants:
                    each.feed(batch, scratch)
                prepared.warnings.append(_ONE_BATCH.format(data.dataset.name))
                loader.close()
            yield loader

    @property
    def _verifies_a_new_file(self) -> bool:
        """Whether the parity gate will run on an ONNX file, since it has no cached verdict."""
        config = self._config
        if config.model.kind != "onnx" or config.settings.no_verify:
            return False
        return not has_cached_verdicts(Path(config.model.location))

    def _prepare(self, scratch: Path, start_backends: Callable[[], None]) -> PreparedModel:
        """Prepare the model, and start the workers in the background where that saves time."""
        config, reference = self._config, self._reference
        is_measured_first = requested_measurements(config, Stage.BEFORE_START)
        may_start = config.starts_side_by_side and not is_measured_first
        if may_start and self._verifies_a_new_file:
            # The reference takes longest, so it starts first. The backends start and convert while
            # it imports PyTorch and evaluates the model.
            reference.start_in_background(self._background_launcher())
            prepared = prepare(config, reference, scratch)
            start_backends()
            return prepared
        if may_start:
            start_backends()
        elif not (config.is_timed or config.on_gpu) and len(config.host_names) < 2:
            reference.before_call = start_backends
        return prepare(config, reference, scratch)

    def _background_launcher(self) -> Launcher:
        """A copy of the launcher that installs nothing and shows no progress."""
        return replace(self._launcher, may_install=False, progress=Progress())

    def _start_ahead(self, pool: WorkerPool, mode: Mode) -> None:
        """Start this mode's workers in the background, without installing or showing progress."""
        start = partial(start_configured, self._background_launcher(), self._config)
        backends = self._config.backends_for(mode)
        pool.start_ahead({x.label: partial(start, x, mode) for x in backends})

    @contextmanager
    def _resized(self, original: PreparedModel, batch_size: int) -> Iterator[PreparedModel]:
        """Prepare the same model at another batch size, for `--max-batch`."""
        # Change the batch axis of each input's --shape. The key "" is a shape given without a name.
        shapes = {
            name: (batch_size, *shape[1:])
            if name in ("", *original.shapes) and shape[0] == original.batch_size
            else shape
            for name, shape in self._config.shapes.items()
        }
        settings = replace(self._config.settings, batch_size=batch_size)
        with scratch_folder() as scratch:
            with closing(self._reference):
                config = replace(self._config, settings=settings, shapes=shapes)
                prepared = self._in_precision(
                    prepare(config, self._reference, scratch), None, scratch
                )
            yield prepared


def _hashes(prepared: PreparedModel, mode: Mode, loader: Loader | None) -> Identity:
    """The hashes of the loaded model and data, which `--resume` compares."""
    hashes = prepared.for_mode(mode).hashes()
    if loader:
        hashes["the data set"] = loader.dataset.name
        hashes["the samples"] = loader.data.samples_hash
        # This entry is a count: the size of the last split.
        hashes["test samples"] = loader.dataset.count([*loader.dataset.splits][-1])
    return hashes


def _obstacle_to_training(config: RunConfig, prepared: PreparedModel) -> str | None:
    """Why the model cannot be trained, if so. Raises `UsageError` if training is the only mode."""
    graph = prepared.for_mode(Mode.TRAIN).graph
    if prepared.training_failure:
        obstacle = prepared.training_failure
    elif prepared.graph.unsupported_reason and not graph.training:
        obstacle = "it has no canonical graph"
    elif graph.stored_dtypes:
        obstacle = "it is quantised or in half precision"
    elif not graph.training:
        obstacle = "none of its outputs has a gradient"
    elif not graph.parameters and (config.is_timed or config.model.is_module):
        obstacle = "it has no weights to train"
    else:
        return None
    if config.modes == (Mode.TRAIN,):
        reason = prepared.graph.unsupported_reason or obstacle
        raise UsageError(f"{config.model.name} cannot be trained: {reason}")
    return obstacle
