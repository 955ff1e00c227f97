"""Chooses the charts for a model's results, and the data in them.

A row is one backend's result. A group, or cell, holds the rows that share a model, a mode and all
settings, and so can be compared. A mode's last phase is its whole step: inference or iteration.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, cycle
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import Element

from samegraph.enums import PHASES
from samegraph.reports.charts import Axis, Point, Series, bars, plot
from samegraph.results.measures import Memory, Training
from samegraph.results.records import Phase, Row
from samegraph.tables import grouping
from samegraph.tables.formatting import figure, plus_minus
from samegraph.tables.grouping import Group, describe_settings, grouped, timed_rows, varying

# The Okabe-Ito palette, which is safe for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#444444", "#b8a800")
_QUANTILES = (0, 0.01, 0.02, *(step / 20 for step in range(1, 20)), 0.98, 0.99, 0.999, 1)
_MIN_LATENCY_SAMPLES = 10
# The most points in a curve, and the least value drawn, since a log axis cannot show zero.
_MAX_NODES, _MIN_ERROR_RATIO = 400, 1e-4
_MAX_LOSSES, _MIN_LOSS = 150, 1e-6


class Plots:
    """Makes a report's charts, with one colour for each backend throughout."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._colours = dict(zip(dict.fromkeys(row.label for row in rows), cycle(_COLOURS)))

    def _series(self, points: dict[str, list[Point]], **style: Any) -> list[Series]:
        """One series for each backend that has points, in that backend's colour."""
        return [Series(name, self._colours[name], x, **style) for name, x in points.items() if x]

    def ranking(self, group: Group) -> Iterator[Element]:
        """A bar chart of median times for each phase of a cell."""
        for name in PHASES[group.mode]:
            series = []
            for row, phase in timed_rows(group, name):
                label = f"{phase.rank or ''}{'=' if phase.tied else ''} {row.label}"
                series.append(Series(label, self._colours[row.label], [_bar(phase)]))
            if series:
                yield bars(group.heading(name), "median ms, with 95% confidence interval", series)

    def latency(self, group: Group) -> Iterator[Element]:
        """The cumulative distribution of per-call latency in a cell, for whole steps only."""
        for name in grouping.STEP_PHASES:
            series = [
                Series(row.label, self._colours[row.label], _quantiles(phase), marker=0)
                for row, phase in timed_rows(group, name)
                if sum(map(len, phase.samples_ms)) >= _MIN_LATENCY_SAMPLES
            ]
            if series:
                axes = Axis("ms", is_log=True), Axis("cumulative % of calls")
                yield plot(f"{group.heading(name)}: latency CDF", *axes, series)

    def throughput(self, rows: list[Row]) -> Iterator[Element]:
        """Throughput against latency, with one point for each batch size."""
        for title, backends in _by_batch([row for row in rows if row.is_ranked]):
            points = {label: _throughput_points(same) for label, same in backends.items()}
            series = self._series(points)
            if any(len(each.points) > 1 for each in series):
                x_axis = Axis("ms per batch; points are batch sizes", is_log=True)
                yield plot(title, x_axis, Axis("samples per second", from_zero=True), series)

    def scaling(self, rows: list[Row]) -> Iterator[Element]:
        """Total throughput and scaling efficiency against the number of replicas."""
        x_axis = Axis("replicas", is_count=True)
        curves = {"total samples per second": _total_rates, "scaling efficiency, %": _efficiencies}
        for title, backends in _by_replicas([row for row in rows if row.is_ranked]):
            for measure, points_of in curves.items():
                points = {label: points_of(same) for label, same in backends.items()}
                if series := [each for each in self._series(points) if len(each.points) > 1]:
                    yield plot(f"{title}: scaling", x_axis, Axis(measure, from_zero=True), series)

    def training(self, group: Group) -> Iterator[Element]:
        """A cell's training loss, and its test accuracy by step and by time."""
        trainings = {x.label: x.training for x in group.rows if x.training and x.training.losses}
        steps, seconds = Axis("step"), Axis("seconds of training", from_zero=True)
        accuracy = Axis("top-1, %")
        for title, x_axis, y_axis, points_of, marker in (
            ("training loss", steps, Axis("loss", is_log=True), _losses, 0),
            ("test accuracy", steps, accuracy, partial(_accuracies, by_time=False), 2.5),
            ("time to accuracy", seconds, accuracy, partial(_accuracies, by_time=True), 2.5),
        ):
            points = {label: points_of(training) for label, training in trainings.items()}
            if series := self._series(points, marker=marker):
                yield plot(group.heading(f"{group.rows[0].model}: {title}"), x_axis, y_axis, series)

    def memory(self, rows: list[Row]) -> Iterator[Element]:
        """Peak memory against batch size."""
        for title, backends in _by_batch(rows):
            points = {label: _memory_points(same) for label, same in backends.items()}
            if series := self._series(points):
                where = "the host" if rows[0].device == "cpu" else "the GPU"
                axes = Axis("batch size"), Axis(f"peak MB on {where}", from_zero=True)
                yield plot(f"{title}: memory", *axes, series)

    def parity(self, rows: list[Row]) -> Iterator[Element]:
        """Each node's worst error in any cell, relative to the error allowed."""
        for mode, same in grouped(rows, lambda row: row.mode).items():
            # `node_shares` has each node's worst error, divided by its bound.
            names = dict.fromkeys(name for row in same for name in row.parity.node_shares)
            backends = grouped(same, lambda row: row.label)
            points = {label: _node_points(list(names), own) for label, own in backends.items()}
            if series := self._series(points, has_line=False, marker=2.2):
                bound = Series("bound", "#c00000", [Point(1, 1), Point(len(names), 1)], marker=0)
                axes = Axis("node, in graph order"), Axis("error / allowed error", is_log=True)
                yield plot(f"Parity of each node ({mode})", *axes, [*series, bound])


def _bar(phase: Phase) -> Point:
    label = f"{figure(phase.median_ms)} {plus_minus(phase.median_ms, phase.ci_ms)}"
    return Point(phase.median_ms, 0, label, x_range=phase.ci_ms)


def _losses(training: Training) -> list[Point]:
    """The loss curve. In a long run, neighbouring steps are averaged."""
    losses = training.losses
    width = 1 + len(losses) // _MAX_LOSSES
    parts = {start: losses[start : start + width] for start in range(0, len(losses), width)}
    return [Point(start + (len(x) + 1) / 2, max(fmean(x), _MIN_LOSS)) for start, x in parts.items()]


def _accuracies(training: Training, by_time: bool) -> list[Point]:
    """Top-1 test accuracy at each evaluation (`milestones`), by step or by seconds of training."""
    elapsed = accumulate(each.train.seconds for each in training.milestones)
    points = []
    for each, seconds in zip(training.milestones, elapsed, strict=True):
        if each.test:
            tip = f"step {each.step:,}: {each.test.top1:.2%}"
            points.append(Point(seconds if by_time else each.step, 100 * each.test.top1, tip=tip))
    return points


def _quantiles(phase: Phase) -> list[Point]:
    samples = sorted(sample for each in phase.samples_ms for sample in each)
    return [Point(samples[round(share * (len(samples) - 1))], 100 * share) for share in _QUANTILES]


def _differing_only_in(rows: list[Row], *names: str) -> Iterator[tuple[str, list[Row]]]:
    """Group the rows that differ only in these settings. Yields each group's title and rows."""
    others = [name for name in varying(rows) if name not in names] if rows else []
    groups = grouped(rows, lambda row: (row.mode, describe_settings(row, others)))
    for (mode, rest), same in groups.items():
        yield ", ".join(filter(None, (same[0].model, PHASES[mode][-1], rest))), same


def _by_batch(rows: list[Row]) -> Iterator[tuple[str, dict[str, list[Row]]]]:
    """Group the rows that differ only in batch size. Yields a title, and sorted rows by backend."""
    for title, same in _differing_only_in(sorted(rows, key=lambda x: x.batch_size), "batch_size"):
        yield title, grouped(same, lambda row: row.label)


def _by_replicas(rows: list[Row]) -> Iterator[tuple[str, dict[str, list[Row]]]]:
    """Like `_by_batch`, for the replica count.

    Each `--variable-update` method gets a group, with the single-replica rows as its baseline.
    """
    ordered = sorted(rows, key=lambda row: row.replicas)
    for title, same in _differing_only_in(ordered, "replicas", "update"):
        alone = [row for row in same if not row.scaling]
        several = [row for row in same if row.scaling]
        for update, own in grouped(several, lambda x: describe_settings(x, ["update"])).items():
            yield ", ".join(filter(None, (title, update))), grouped(alone + own, lambda x: x.label)


def _total_rates(rows: list[Row]) -> list[Point]:
    """Total throughput by replica count. Without a one-replica row, `one_replica_ms` stands in."""
    # The last two arguments of `Point` are its error bars, here of zero width along x.
    points = [
        Point(row.replicas, x.y, "", f"{row.label}: {figure(x.y)}", [row.replicas] * 2, x.y_range)
        for row in rows
        for x in _throughput_points([row])
    ]
    if rows[0].scaling and (ms := rows[0].scaling.one_replica_ms):
        rate = 1000 * rows[0].batch_size / ms
        points.insert(0, Point(1, rate, tip=f"{rows[0].label}: {figure(rate)}"))
    return points


def _efficiencies(rows: list[Row]) -> list[Point]:
    points = [Point(1, 100)]
    for row in rows:
        if row.scaling and (share := row.scaling.efficiency):
            ends = [100 * end for end in row.scaling.efficiency_ci or ()]
            tip = f"{row.label}: {share:.0%}"
            points.append(Point(row.replicas, 100 * share, "", tip, [row.replicas] * 2, ends))
    return points


def _throughput_points(rows: list[Row]) -> list[Point]:
    points = []
    for row in rows:
        if phase := (row.phases or {}).get(PHASES[row.mode][-1]):
            ms, rate = phase.median_ms, phase.samples_per_second
            tip = f"{row.label}, batch {row.batch_size}: {figure(ms)} ms, {figure(rate)} samples/s"
            rates = phase.ci_ms and [rate * ms / end for end in phase.ci_ms]
            points.append(Point(ms, rate, str(row.batch_size), tip, phase.ci_ms, rates))
    return points


def _memory_points(rows: list[Row]) -> list[Point]:
    readings: dict[int, Memory] = {}
    for row in rows:
        # `probes` has the memory used at each batch size that fit, in the search for the largest.
        probes = row.max_batch.probes if row.max_batch else {}
        # The keys are batch sizes as JSON strings. Skip others, which an edited file may have.
        readings |= {int(size): each for size, each in probes.items() if size.isdecimal()}
        if row.memory:
            readings[row.batch_size] = row.memory
    points = []
    for size, x in sorted(readings.items()):
        # On a GPU, prefer the whole process's use (`card_bytes`) to that of its tensors alone.
        peak = x.host_bytes if rows[0].device == "cpu" else x.card_bytes or x.allocator_bytes
        if peak is not None:
            tip = f"{rows[0].label}, batch {size}: {figure(peak, 1e6)} MB"
            points.append(Point(size, peak / 1e6, tip=tip))
    return points


def _node_points(names: list[str], rows: list[Row]) -> list[Point]:
    """Each node's error over its bound. A long graph keeps the worst of each few neighbours."""
    worst: dict[str, float] = {}
    for name, ratio in (pair for row in rows for pair in row.parity.node_shares.items()):
        worst[name] = max(ratio, worst.get(name, 0))
    known = [(worst[name], number, name) for number, name in enumerate(names, 1) if name in worst]
    step = 1 + len(known) // _MAX_NODES
    chosen = (max(known[start : start + step]) for start in range(0, len(known), step))
    return [
        Point(number, max(ratio, _MIN_ERROR_RATIO), tip=f"{name}: {ratio:.2g} of its bound")
        for ratio, number, name in chosen
    ]
