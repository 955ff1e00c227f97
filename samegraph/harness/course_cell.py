"""The cell of `train` and of `evaluate`: each backend in turn, on the same batches."""

from pathlib import Path

from samegraph.graph.store import save_arrays
from samegraph.harness.contender import Contender
from samegraph.harness.energy_pass import warn_of_strangers
from samegraph.harness.examiner import Examiner, admit
from samegraph.harness.learner import Learner
from samegraph.harness.loader import Loader
from samegraph.harness.savepoint import Savepoint, claimed, notes_of
from samegraph.harness.setting import Setting
from samegraph.results import Row
from samegraph.training.checkpoints import Checkpoint

_UNTRAINED = "These weights are random: give --checkpoint or --pretrained."


class CourseCell:
    def __init__(self, setting: Setting, mode: str, loader: Loader, scratch: Path) -> None:
        assert setting.plan.course is not None
        self._setting, self._loader, self._scratch = setting, loader, scratch
        self._course, self._choices = setting.plan.course, setting.plan.choices_for(mode)
        self._members: list[Contender] = []
        self._start = Checkpoint(self._course.checkpoint) if self._course.checkpoint else None
        weights = self._start.weights(setting.subject.graph) if self._start else {}
        self._weights = save_arrays(weights, scratch / "start")
        notes = self._start and self._start.notes
        loader.standardise(notes and (notes.mean, notes.deviation))

    def run(self) -> None:
        warn_of_strangers(self._setting)
        if self._course.lessons:
            with claimed(self._course.checkpoint_dir):
                self._train()
        else:
            self._evaluate()

    def rows(self) -> list[Row]:
        rows = [member.row for member in self._members]
        told = [x for x in rows if x.status != "ok" or x.test or (x.training and x.training.losses)]
        for row in told:
            row.phases = {}
        return told

    def _train(self) -> None:
        setting, folder = self._setting, self._course.checkpoint_dir
        graph = setting.subject.graph
        shapes = {name: graph.types[name].shape for name in graph.state}
        notes = notes_of(setting.plan, self._loader, shapes, self._weights)
        # All before the first step, so that a checkpoint of another run is refused at once.
        savepoints = [Savepoint(folder, x.label, notes) if folder else None for x in self._choices]
        for choice, savepoint in zip(self._choices, savepoints, strict=True):
            learner = Learner(setting, self._loader, choice, savepoint, self._scratch / "weights")
            self._members.append(learner.member)
            learner.run(self._start)
        runs = [row.training for row in self.rows() if row.training and row.training.losses]
        if len({(len(x.losses), x.batches_crc) for x in runs}) > len({len(x.losses) for x in runs}):
            setting.results.errors.append(
                "The backends did not get the same batches: did the data change meanwhile?"
            )

    def _evaluate(self) -> None:
        origin = self._setting.plan.origin
        if origin.is_adjustable and not (self._start or origin.has_trained_weights):
            self._setting.warn(_UNTRAINED)
        for choice in self._choices:
            examiner = Examiner(self._setting, self._loader, choice)
            self._members.append(member := examiner.member)
            try:
                with member.failure_into_row():
                    if admit(member):
                        member.row.test = examiner.test(self._weights, self._scratch / "start")
                        member.row.test_accuracy = member.row.test.top1
            finally:
                member.close()
