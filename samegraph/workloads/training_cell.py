"""The cell of `train` and of `evaluate`: each backend in turn, on the same batches."""

from pathlib import Path

from samegraph.config.identity import Identity, content_hash, files_hash, of_machine, of_target
from samegraph.datasets.loader import Loader
from samegraph.execution.context import RunContext
from samegraph.execution.session import BackendSession
from samegraph.files.cache import fingerprint
from samegraph.graph.store import index_of, save_arrays
from samegraph.measurements.energy import warn_of_other_gpu_processes
from samegraph.results.records import Row
from samegraph.study.cell_identity import files_read
from samegraph.training.checkpoint_manager import CheckpointManager, claimed, new_weights_folder
from samegraph.training.checkpoints import Checkpoint, CheckpointMetadata
from samegraph.training.layers import layers_of
from samegraph.workloads.evaluator import Evaluator, admit
from samegraph.workloads.trainer import Trainer


class TrainingCell:
    def __init__(self, context: RunContext, mode: str, loader: Loader, scratch: Path) -> None:
        assert context.config.course is not None
        self._context, self._loader, self._scratch = context, loader, scratch
        self._course, self._backends = context.config.course, context.config.backends_for(mode)
        self._sessions: list[BackendSession] = []
        self._start = Checkpoint(self._course.checkpoint) if self._course.checkpoint else None
        prepared, weights = context.prepared, {}
        if self._start:
            self._start.check_network(prepared.graph, context.config.model, prepared.weight_names)
            weights = self._start.weights(prepared.graph)
        self._weights = save_arrays(weights, scratch / "start")

    def run(self) -> None:
        warn_of_other_gpu_processes(self._context)
        if self._course.hyperparameters:
            with claimed(self._course.checkpoint_dir):
                self._train()
        else:
            self._evaluate()

    def rows(self) -> list[Row]:
        rows = [session.row for session in self._sessions]
        told = [x for x in rows if x.status != "ok" or x.test or (x.training and x.training.losses)]
        for row in told:
            row.phases = {}
        return told

    def _train(self) -> None:
        context, folder = self._context, self._course.checkpoint_dir
        if folder is None:
            assert self._course.weights_home is not None
            folder = new_weights_folder(self._course.weights_home, context.config.model.name)
        notes, samples = self._notes(), self._loader.data.trained_samples
        # All before the first step, so that a checkpoint of another run is refused at once.
        savepoints = [CheckpointManager(folder, x.label, notes, samples) for x in self._backends]
        for backend, checkpoints in zip(self._backends, savepoints, strict=True):
            trainer = Trainer(
                context, self._loader, backend, checkpoints, self._scratch / "weights"
            )
            self._sessions.append(trainer.session)
            trainer.run(self._start)
        runs = [row.training for row in self.rows() if row.training and row.training.losses]
        if len({(len(x.losses), x.batches_crc) for x in runs}) > len({len(x.losses) for x in runs}):
            context.results.errors.append(
                "The backends did not get the same batches: did the data change meanwhile?"
            )

    def _notes(self) -> CheckpointMetadata:
        spec, feeding = self._context.config.model, self._loader.feeding
        has_weights_size = spec.pretrained and spec.kind != "zoo"
        return CheckpointMetadata(
            model=spec.name,
            classes=spec.classes,
            input_size=list(spec.size or (feeding.shape if has_weights_size else ())),
            mean=list(feeding.statistics[0]),
            deviation=list(feeding.statistics[1]),
            crop=feeding.crop,
            class_names=self._loader.data.class_names,
            layers=layers_of(self._context.prepared.graph),
            settings=self._identity(),
        )

    def _identity(self) -> Identity:
        """The length of the run is left out, so that a finished one can be taken further."""
        config, prepared, loader = self._context.config, self._context.prepared, self._loader
        graph, hyperparameters, size = (
            prepared.graph,
            self._course.hyperparameters,
            loader.feeding.batch_size,
        )
        assert hyperparameters is not None
        shapes = {name: graph.types[name].shape for name in graph.state}
        identity = {
            "model": config.model.name,
            "network": fingerprint(shapes, loader.feeding.shape),
            "starting weights": fingerprint(self._weights),
            "data": loader.data.digest,
            "the samples": loader.data.contents,
            "--batch-size": size
            if config.replicas == 1
            else f"{size} on {config.replicas} replicas",
            "--pretrained": config.model.pretrained,
            **of_target(config.target, config.device, trains=True),
            "--device": config.device.kind,
            "--learning-rate": hyperparameters.learning_rate,
            "--lr-schedule": hyperparameters.schedule,
            "--warmup-steps": hyperparameters.warmup_steps,
            "--augment": loader.feeding.augment,
            **of_machine(self._context.results.environment),
        }
        if config.target.optimizer.moments:
            identity["optimiser state"] = self._course.checkpoint_dir is not None
        # The graph's hash would change with samegraph's release, and a library's seeding may too.
        if not config.model.is_adjustable:
            identity["the model's file"] = files_hash(files_read(config)["the model's file"])
            identity["the model's code"] = prepared.facts.code
            own = index_of({name: graph.weights[name] for name in graph.state})
            identity["the model's weights"] = content_hash(self._weights or own)
        return identity

    def _evaluate(self) -> None:
        for backend in self._backends:
            evaluator = Evaluator(self._context, self._loader, backend)
            self._sessions.append(session := evaluator.session)
            try:
                with session.failure_into_row():
                    if admit(session):
                        session.row.test = evaluator.test(self._weights, self._scratch / "start")
                        session.row.test_accuracy = session.row.test.top1
            finally:
                session.close()
