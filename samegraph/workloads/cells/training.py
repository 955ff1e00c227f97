"""The cell of `train`."""

from samegraph.config.identity import Identity, files_hash, hash_of, of_machine
from samegraph.config.settings import Use
from samegraph.enums import Mode
from samegraph.files.cache import fingerprint
from samegraph.graph.store import index_of
from samegraph.models.files_read import files_read
from samegraph.training.checkpoint_manager import CheckpointManager, claimed, new_weights_folder
from samegraph.training.checkpoints import CheckpointMetadata
from samegraph.training.layers import layers_of
from samegraph.workloads.cells.evaluation import EvaluationCell
from samegraph.workloads.cells.trainer import Trainer


class TrainingCell(EvaluationCell):
    """Trains one backend after another, from the same weights and on the same batches."""

    def run(self) -> None:
        config = self._context.config
        folder = config.checkpoint_dir or new_weights_folder(config.weights_home, config.model.name)
        metadata = self._metadata()
        # The hashes of the samples that the weights learn from, which each checkpoint stores.
        samples = self._loader.data.trained_samples
        backends = self._backends
        # Lock the folder against other runs.
        with claimed(config.checkpoint_dir):
            # Create all managers before any training, to refuse another run's checkpoint at once.
            managers = [CheckpointManager(folder, x.label, metadata, samples) for x in backends]
            for backend, manager in zip(backends, managers, strict=True):
                trainer = Trainer(self._run, backend, manager)
                self._sessions.append(trainer.session)
                trainer.run(self._start)
        runs = [row.training for row in self.rows() if row.training and row.training.losses]
        # Runs with the same number of steps must have the same checksum of their batches.
        if len({(len(x.losses), x.batches_crc) for x in runs}) > len({len(x.losses) for x in runs}):
            self._context.results.errors.append(
                "The backends did not get the same batches: did the data change meanwhile?"
            )

    def _metadata(self) -> CheckpointMetadata:
        model, batch_spec = self._context.config.model, self._loader.batch_spec
        # For a library's pretrained model, record the input size even if none was given.
        has_size_of_weights = model.pretrained and model.kind != "zoo"
        return CheckpointMetadata(
            model=model.name,
            classes=model.classes,
            input_size=list(model.size or (batch_spec.shape if has_size_of_weights else ())),
            mean=list(batch_spec.statistics[0]),
            deviation=list(batch_spec.statistics[1]),
            crop=batch_spec.crop,
            class_names=self._loader.data.class_names,
            layers=layers_of(self._context.prepared.graph),
            settings=self._identity(),
        )

    def _identity(self) -> Identity:
        """What a run must share to resume this one. The number of steps is free to grow."""
        config, prepared, loader = self._context.config, self._context.prepared, self._loader
        assert config.hyperparameters is not None
        graph = prepared.graph
        size, replicas = loader.batch_spec.batch_size, config.settings.replicas
        shapes = {name: graph.types[name].shape for name in graph.state}
        identity = {
            "model": config.model.name,
            "network": fingerprint(shapes, loader.batch_spec.shape),
            "starting weights": fingerprint(self._weights),
            "data": loader.data.digest,
            "the samples": loader.data.samples_hash,
            "--batch-size": size if replicas == 1 else f"{size} on {replicas} replicas",
            **config.settings.key(Use.CHECKPOINT_KEY, Mode.TRAIN),
            "--device": config.device.kind,
            "--learning-rate": config.hyperparameters.learning_rate,
            "--lr-schedule": config.hyperparameters.lr_schedule,
            "--warmup-steps": config.hyperparameters.warmup_steps,
            **of_machine(self._context.results.environment),
        }
        # Only a checkpoint in --checkpoint-dir stores the optimiser's state, such as momentum.
        if config.target.optimizer.moments:
            identity["optimiser state"] = config.checkpoint_dir is not None
        # Identify a user's model by its file, code and weights. The graph's hash is not used, since
        # it changes with samegraph's release. An adjustable model comes from the zoo, torchvision
        # or timm, and its initial weights are not hashed, since their seeding may change.
        if not config.model.is_adjustable:
            identity["the model's file"] = files_hash(files_read(config)["the model's file"])
            identity["the model's code"] = prepared.info.code
            own = index_of({name: graph.weights[name] for name in graph.state})
            identity["the model's weights"] = hash_of(self._weights or own)
        return identity
