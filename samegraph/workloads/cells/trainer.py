"""Takes one backend through a training run.

An eval point is a step at which the test split is scored; `Training.milestones` lists their scores.
Moments are the optimiser's state tensors, such as momentum. The graph's `state` names its
parameters and buffers.
"""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.config.training import CheckpointOptions
from samegraph.distributed.replicated_session import new_session
from samegraph.enums import Mode, Status
from samegraph.errors import Unsupported, UsageError
from samegraph.execution.gpu_memory import can_share, measure_footprint
from samegraph.graph.model import Arrays
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.ipc.replies import TrainReply
from samegraph.monitoring.energy_meter import EnergyMeter, energy_of_replicas, metered
from samegraph.results.measures import EvalPoint, Score, Training
from samegraph.run_config import BackendSpec
from samegraph.training.checkpoint_manager import CheckpointManager
from samegraph.training.checkpoints import Checkpoint, moment_tensors
from samegraph.training.scoring import joined
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.cells.evaluation import Evaluator, failure_with, start_verified

_FINISHED = "{} had already finished: its figures are those in its checkpoint."
_IN_TURNS = (
    "The training and the tests of {} took turns on the GPU. Training resumed in a fresh worker"
    " after each test, where dropout draws its masks from the seed again."
)


class Trainer:
    """Trains one backend, evaluates it every `--eval-every` steps, and saves its checkpoints."""

    def __init__(self, run: PreparedRun, backend: BackendSpec, manager: CheckpointManager) -> None:
        assert run.loader is not None
        context, loader = run.context, run.loader
        config = context.config
        hyperparameters = config.hyperparameters
        assert hyperparameters is not None
        self.session = new_session(context, backend, Mode.TRAIN)
        self._context, self._loader, self._checkpoints = context, loader, manager
        self._folder = run.scratch / "weights"
        self._optimizer = config.target.optimizer
        epoch = loader.steps_per_epoch()
        self._schedule = hyperparameters.schedule(epoch)
        self._eval_every = hyperparameters.eval_every or epoch
        self._evaluator = None if config.eval_samples == 0 else Evaluator(context, loader, backend)
        self._takes_turns = False
        """Whether the training and the inference worker cannot both be on the GPU."""
        self._graph = context.prepared.for_mode(Mode.TRAIN).graph
        self._inference_graph = context.prepared.graph
        self._record = Training(
            steps_per_epoch=epoch,
            learning_rate=hyperparameters.learning_rate,
            schedule=hyperparameters.lr_schedule,
            warmup_steps=hyperparameters.warmup_steps,
            augment=loader.batch_spec.augment,
            has_dropout=bool(self._graph.nodes_of("Dropout")),
            target_accuracy=hyperparameters.target_accuracy,
        )

    @property
    def _step(self) -> int:
        return len(self._record.losses)

    @property
    def _is_done(self) -> bool:
        return self._step >= self._schedule.steps or self._record.seconds_to_target is not None

    def run(self, start: Checkpoint | None) -> None:
        """Train to the end. An earlier checkpoint of this run takes precedence over `start`."""
        session = self.session
        try:
            with session.recording_failure():
                if self._start_workers():
                    self._prepare_state(start)
                    self._train()
        finally:
            for each in session.with_companions:
                each.close()
            if self._evaluator:
                self._evaluator.session.close()

    def _start_workers(self) -> bool:
        """Start and verify the training and inference workers. Returns whether they are ready."""
        session, row = self.session, self.session.row
        devices = self._context.config.devices
        in_training = measure_footprint(devices, lambda: start_verified(session))
        if row.status != Status.OK:
            return False
        # A backend that cannot run a whole training step has left its reason here.
        if reason := row.missing_phases.pop("iteration", None):
            raise Unsupported(reason)
        # Restart the worker if it has run the gate or timed layouts, since the memory that those
        # leave allocated would count as training memory.
        has_leftovers = session.has_timed_layouts or (session.is_checked and not row.parity.cached)
        tests_on_gpu = self._evaluator is not None and self._context.config.on_gpu
        if has_leftovers or tests_on_gpu:
            session.close()
        if self._evaluator:
            in_tests = measure_footprint(devices, self._evaluator.start_or_raise)
            if tests_on_gpu and not can_share(devices, [in_training, in_tests]):
                self._takes_turns = True
                self._context.results.warn(_IN_TURNS.format(row.label))
                self._evaluator.session.close()
        return session.is_running or start_verified(session)

    def _prepare_state(self, start: Checkpoint | None) -> None:
        """Load the starting weights, or the whole state of an earlier checkpoint."""
        graph = self._graph
        moments = []
        # Weights that only training uses, such as an auxiliary head's, may be missing from a state
        # dict or an older checkpoint.
        optional = set(graph.state).difference(self._inference_graph.state)
        self._checkpoints.require({f"{self.session.row.backend} release": self.session.row.version})
        if earlier := self._checkpoints.earlier():
            assert earlier.metadata is not None
            assert earlier.metadata.training is not None
            start = earlier
            target = self._record.target_accuracy
            self._record = replace(earlier.metadata.training, target_accuracy=target)
            if self._step > self._schedule.steps:
                self._checkpoints.refuse(f"{self._step:,} steps, not {self._schedule.steps:,}")
            moments = earlier.moments(graph, self._optimizer.moments, optional)
            self._update_totals()
            if self._is_done:
                self._context.results.warn(_FINISHED.format(self.session.row.label))
            else:
                self._record.resumed_at.append(self._step)
        self._untrained = self._untrained_weights(start)
        weights = start.weights(graph, optional) | self._untrained if start else {}
        self._weights = save_arrays(weights, self._emptied_folder())
        self._moments = [save_arrays(moment, self._folder) for moment in moments]
        # The earliest checkpoints have no layer names to show that the network is the same.
        if earlier and earlier.metadata and earlier.metadata.layers is None:
            self._check_last_test()
        if self.session.is_running:
            self._load_state()
        self.session.row.training = self._record
        self._saved_at = time.monotonic()

    def _load_state(self) -> None:
        state = [self._weights, *self._moments]
        service = self.session.training_rpc()
        service.begin_training(str(self._folder), state, self._step, self._schedule)

    def _test(self, evaluator: Evaluator) -> Score:
        """Score the saved weights on the test split.

        If the GPU cannot hold both workers, the training worker is closed first.
        """
        if not self._takes_turns:
            return evaluator.test(self._weights, self._folder)
        self.session.close()
        evaluator.start_or_raise()
        with closing(evaluator.session):
            return evaluator.test(self._weights, self._folder)

    def _check_last_test(self) -> None:
        """Refuse a checkpoint without layer names unless it scores as it did when saved."""
        before = self._record.milestones[-1].test
        if self._evaluator and before and before.samples == self._evaluator.samples:
            now = self._test(self._evaluator)
            if not math.isclose(now.loss, before.loss, rel_tol=1e-3, abs_tol=1e-5):
                losses = f"its test loss was {before.loss:.4g}, and is {now.loss:.4g} now"
                self._checkpoints.refuse(f"another network or other samples ({losses})")

    def _untrained_weights(self, start: Checkpoint | None) -> Arrays:
        """The weights that inference needs and training leaves alone, such as frozen batch norm."""
        own = self._inference_graph
        untrained = set(own.state) - set(self._graph.state)
        given = start.weights(own) if start else own.weights
        for name in sorted(untrained):
            if start and not np.array_equal(given[name], own.weights[name]):
                raise UsageError(
                    f"{start.path} has other values for {name}, which the module keeps frozen:"
                    " load them in its factory"
                )
        return {name: given[name] for name in own.state if name in untrained}

    def _train(self) -> None:
        row = self.session.row
        before = self._step
        with metered(*self._context.config.devices) as meter:
            while not self._is_done:
                self._train_to_eval_point(meter)
            samples = (self._step - before) * row.batch_size
            phase = "training"
            if row.scaling and samples:
                # `seats` has one entry for each replica.
                replicas = row.scaling.seats
                by_host = [meter.powers(samples)]
                row.energy = energy_of_replicas(replicas, by_host, phase, meter.seconds, samples)
            else:
                row.energy = meter.energy(phase, samples)
        if samples and self.session.is_running:
            self.session.record_training_memory()
        last = self._record.milestones[-1]
        # Evaluate again if a finished checkpoint comes from a run with other --eval-samples.
        if self._evaluator and (last.test is None or last.test.samples != self._evaluator.samples):
            last.test = self._test(self._evaluator)
            self._update_totals()
        row.test = last.test
        row.test_accuracy = last.test.top1 if last.test else None

    def _train_to_eval_point(self, meter: EnergyMeter) -> None:
        session, record, progress = self.session, self._record, self._context.progress
        save_seconds = self._context.config.options[CheckpointOptions].checkpoint_seconds
        end = min(self._schedule.steps, (self._step // self._eval_every + 1) * self._eval_every)
        if not session.is_running:  # it was closed to free the GPU for an evaluation
            if not start_verified(session):
                raise failure_with(session.row.status, session.row.reason)
            self._load_state()
        session.show_progress(f"steps {self._step + 1:,} to {end:,} of {self._schedule.steps:,}")
        with self._loader.streaming(session.training_rpc(), "train", range(self._step, end)):
            while self._step < end:
                with meter.counting():
                    reply = session.train(end - self._step, record.batches_crc)
                self._record_steps(reply)
                progress.detail(f"step {self._step:,}, loss {reply.score.loss:.3f}")
                is_due = time.monotonic() - self._saved_at >= save_seconds
                # Between eval points, write a checkpoint every --checkpoint-seconds.
                if self._context.config.checkpoint_dir and is_due and self._step < end:
                    with self._saving():
                        pass  # only write the checkpoint
        # Read the peak now, since the test will close this worker.
        if self._takes_turns:
            session.record_training_memory()
        with self._saving():
            if self._evaluator:
                record.milestones[-1].test = self._test(self._evaluator)
                self._update_totals()

    def _record_steps(self, reply: TrainReply) -> None:
        score = reply.score
        record, points = self._record, self._record.milestones
        # Merge these steps into the last entry, unless that one ended at an evaluation step.
        if points and points[-1].test is None and self._step % self._eval_every:
            score = joined([points.pop().train, score])
        record.losses += reply.losses
        record.batches_crc = reply.crc
        points.append(EvalPoint(step=self._step, train=score))
        self._update_totals()

    def _update_totals(self) -> None:
        record, row = self._record, self.session.row
        total = joined([point.train for point in record.milestones])
        record.compute_seconds, record.data_seconds = total.compute_seconds, total.data_seconds
        record.samples_per_second = total.samples / total.seconds
        if row.scaling:
            row.scaling.samples_per_second_per_replica = record.samples_per_second / row.replicas
        record.seconds_to_target = _seconds_to_target(record)
        if self._checkpoints.path.exists():
            record.checkpoint = str(self._checkpoints.path)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Fetch the current weights, run the `with` block, and write a checkpoint in any case."""
        names = self._optimizer.moments if self._context.config.checkpoint_dir else ()
        folder = self._emptied_folder()
        # The moments are needed for a resumable checkpoint, or to restart a closed worker.
        with_moments = bool(names or (self._takes_turns and self._optimizer.moments))
        service = self.session.training_rpc()
        self._weights, *self._moments = service.save_state(str(folder), with_moments)
        self._weights |= save_arrays(self._untrained, folder)
        try:
            yield
        finally:
            kept = self._moments[: len(names)]
            moments = moment_tensors(names, [load_arrays(x, folder) for x in kept])
            self._checkpoints.write(self._record, load_arrays(self._weights, folder) | moments)
            self._record.checkpoint = str(self._checkpoints.path)
            self._saved_at = time.monotonic()

    def _emptied_folder(self) -> Path:
        shutil.rmtree(self._folder, ignore_errors=True)
        return self._folder


def _seconds_to_target(record: Training) -> float | None:
    """The training time, without tests, until the target accuracy was reached, if it was."""
    elapsed = 0.0
    for point in record.milestones:
        elapsed += point.train.seconds
        if record.target_accuracy and point.test and point.test.top1 >= record.target_accuracy:
            return elapsed
    return None
