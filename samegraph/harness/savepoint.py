"""One backend's checkpoint in `--checkpoint-dir`, which only the same run may carry on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from samegraph.cache import fingerprint, locked
from samegraph.errors import UsageError
from samegraph.graph.model import Arrays
from samegraph.harness.loader import Loader
from samegraph.harness.plan import Plan
from samegraph.measures import Training
from samegraph.training.checkpoints import Checkpoint, Notes, write_checkpoint

_BY_HASH = ("network", "data", "starting weights")


@contextmanager
def claimed(folder: Path | None) -> Iterator[None]:
    def refuse() -> None:
        raise UsageError(f"--checkpoint-dir: another run is using {folder}")

    if folder is None:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", refuse):
        for left_by_a_kill in folder.iterdir():
            if re.fullmatch(r"\.[0-9a-f]{12}\.partial", left_by_a_kill.name):
                left_by_a_kill.unlink()
        yield


class Savepoint:
    def __init__(self, folder: Path, label: str, notes: Notes) -> None:
        self.path = folder / f"{label}.safetensors"
        self._notes = replace(notes, settings=notes.settings | {"backend": label})
        if earlier := self.earlier():
            self._check(earlier.notes)

    def earlier(self) -> Checkpoint | None:
        return Checkpoint(self.path) if self.path.exists() else None

    def _check(self, found: Notes | None) -> None:
        advice = "give another --checkpoint-dir, and start from its weights with --checkpoint"
        if not (found and found.training and found.training.milestones):
            raise UsageError(f"{self.path} is not of a run that can be resumed; {advice}")
        for name, wanted in self._notes.settings.items():
            if (theirs := found.settings.get(name)) != wanted:
                what = f"other {name}" if name in _BY_HASH else f"{name} {theirs}, not {wanted}"
                raise UsageError(f"{self.path} is of a run with {what}; {advice}")

    def write(self, training: Training, tensors: Arrays) -> None:
        write_checkpoint(
            self.path, replace(self._notes, training=replace(training, checkpoint=None)), tensors
        )


def notes_of(plan: Plan, loader: Loader, shapes: object, start: object) -> Notes:
    """The length of the run is left out, so that a finished one can be taken further."""
    assert plan.course is not None
    assert plan.course.lessons is not None
    origin, target, lessons = plan.origin, plan.target, plan.course.lessons
    (mean, deviation), size = loader.feeding.statistics, loader.feeding.batch_size
    return Notes(
        model=origin.name,
        classes=origin.classes,
        input_size=list(origin.size),
        mean=list(mean),
        deviation=list(deviation),
        settings={
            "model": origin.name,
            "data": loader.digest,
            "--batch-size": size if plan.replicas == 1 else f"{size} on {plan.replicas} replicas",
            "--seed": target.seed,
            "--pretrained": origin.pretrained,
            "network": fingerprint(shapes, loader.feeding.shape),
            "starting weights": fingerprint(start),
            "--device": plan.device.kind,
            "--precision": target.precision,
            "--optimizer": target.optimizer.name,
            "--weight-decay": target.optimizer.weight_decay,
            "--clip-norm": target.optimizer.clip_norm,
            "--learning-rate": lessons.learning_rate,
            "--lr-schedule": lessons.schedule,
            "--warmup-steps": lessons.warmup_steps,
            "--augment": loader.feeding.augment,
        },
    )
