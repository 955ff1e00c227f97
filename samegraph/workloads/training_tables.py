"""The tables of `train` and `evaluate`."""

import math
from collections.abc import Sequence

from samegraph.enums import Status
from samegraph.results.measures import Score
from samegraph.results.records import Row
from samegraph.stats.intervals import wilson_interval
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row

FIRST_STEPS = 20
"""The number of steps over which the backends' losses are compared."""
_IN_TURN = "The backends ran in turn, once each, so their times are not ranked; `run` ranks them."


def describe_training(row: Row) -> str:
    """The learning rate and augmentation of a training run, for its heading."""
    if not (training := row.training):
        return ""
    words = [f"learning rate {training.learning_rate:g} ({training.schedule})"]
    if training.warmup_steps:
        words.append(f"{training.warmup_steps:,} warm-up steps")
    if training.augment:
        words.append("augmented")
    return ", ".join(words)


def _score_cells(score: Score | None) -> list[str]:
    if score is None:
        return ["", "", ""]
    top5 = "" if score.top5 is None else f"{100 * score.top5:.2f}"
    return [f"{100 * score.top1:.2f}", top5, figure(score.loss)]


def sampling_error(score: Score) -> float:
    """The sampling error of top-1 accuracy: the longer side of Wilson's 95% interval."""
    low, high = wilson_interval(score.top1, score.samples)
    return max(score.top1 - low, high - score.top1)


def accuracy_table(groups: list[Group]) -> Table:
    """Each backend's test and training accuracy and loss."""

    def cells_of(row: Row) -> list[str] | None:
        # `milestones` holds the scores at each evaluation during the training.
        last = row.training.milestones[-1] if row.training and row.training.milestones else None
        if row.status != Status.OK or not (last or row.test):
            return None
        cells = _score_cells(row.test) + _score_cells(last.train if last else None)
        return [*cells, _loss_difference(row, next(x.rows for x in groups if row in x.rows))]

    header = ("Test", "top-5", "loss", "Train", "top-5", "loss", "Loss diff")
    rows = [row for group in groups for row in group.rows if row.status == Status.OK]
    legend = []
    if tests := [row.test for row in rows if row.test]:
        error = math.ceil(1000 * max(map(sampling_error, tests))) / 10
        legend.append(f"{tests[0].samples:,} test samples leave ±{error} points (95% interval).")
    if any(row.training for row in rows):
        legend.append("Train is averaged over the batches since the previous evaluation.")
    if any(_loss_difference(row, group.rows) for group in groups for row in group.rows):
        legend.append(
            f"Loss diff is the largest difference from the first backend's loss in the first"
            f" {FIRST_STEPS} steps."
        )
    return table_by_row("Accuracy, %", header, groups, cells_of, " ".join(legend))


def _loss_difference(row: Row, peers: Sequence[Row]) -> str:
    """The largest difference from the first backend's loss, over the first steps.

    It is empty for a model with dropout, since each framework draws different masks.
    """
    first = next((x.training for x in peers if x.training and x.status == Status.OK), None)
    if not (first and row.training) or first is row.training or first.has_dropout:
        return ""
    pairs = zip(first.losses[:FIRST_STEPS], row.training.losses, strict=False)
    return f"{max((abs(a - b) for a, b in pairs), default=0):.1e}"


def duration_table(groups: list[Group]) -> Table:
    """Each backend's time, split into computing and waiting for data."""

    def cells_of(row: Row) -> list[str] | None:
        training = row.training
        part = training or row.test
        if row.status != Status.OK or not part:
            return None
        seconds = part.compute_seconds + part.data_seconds
        batch = row.replicas * row.batch_size
        samples = len(training.losses) * batch if training else row.test and row.test.samples
        target = ""
        if training and training.target_accuracy:
            target = figure(training.seconds_to_target) or "never"
        return [
            f"{len(training.losses):,}" if training else "",
            *map(figure, (seconds, part.compute_seconds, part.data_seconds)),
            target,
            figure(samples / seconds if samples and seconds else None),
        ]

    header = ("Steps", "Total", "Compute", "Data wait", "To target", "Samples/s")
    return table_by_row("Time, s", header, groups, cells_of, _IN_TURN)
