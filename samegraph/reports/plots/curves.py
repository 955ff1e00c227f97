"""Chooses the line and scatter charts for a model's results, and the data in them.

A row is one backend's result. A group, or cell, holds the rows that share a model, a mode and all
settings, and so can be compared. A mode's last phase is its whole step: inference or iteration.

What is compared shares a chart: a colour for each backend, and a line style for each setting.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import Element

from samegraph.enums import INFER_AND_TRAIN, PHASES
from samegraph.reports.plots.charts import DASHES, Axis, Point, Series, plot
from samegraph.results.measures import Memory, Percentile
from samegraph.results.records import Phase, Row
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import Group, describe_settings, grouped, varying

_RowsBySetting = dict[str, list[Row]]
_PointsOf = Callable[[list[Row]], list[Point]]
# The Okabe-Ito palette, which is safe for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c", "#b8a800")
_QUANTILES = (0, 0.01, 0.02, *(step / 20 for step in range(1, 20)), 0.98, 0.99, 0.999, 1)
_MIN_LATENCY_SAMPLES = 10
# The most points in a curve, and the least value drawn, since a log axis cannot show zero.
_MAX_NODES, _MIN_ERROR_RATIO = 400, 1e-4
_MAX_LOSSES, _MIN_LOSS = 150, 1e-6


class Plots:
    """Makes a report's charts, with one colour for each backend throughout."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.colours = dict(zip(dict.fromkeys(row.label for row in rows), cycle(COLOURS)))

    def _series(self, settings: _RowsBySetting, points_of: _PointsOf, **style: Any) -> list[Series]:
        """One series for each backend at each setting, if its rows there give any points."""
        return [
            Series(label, self.colours[label], points, setting=setting, **style)
            for setting, rows in settings.items()
            for label, own in grouped(rows, lambda row: row.label).items()
            if (points := points_of(own))
        ]

    def latency(self, groups: list[Group]) -> Iterator[Element]:
        """The cumulative distribution of per-call latency, for whole steps only."""
        axes = Axis("ms", is_log=True), Axis("cumulative % of calls")
        # A decode step has no distribution here, since each of its times is a mean of many steps.
        for mode in INFER_AND_TRAIN:
            cells = {group.label: group.rows for group in groups if group.mode == mode}
            series = self._series(cells, _quantiles, marker=0)
            yield from _overlaid(f"{PHASES[mode][-1]}: latency CDF", *axes, series)

    def throughput(self, rows: list[Row]) -> Iterator[Element]:
        """Throughput against latency, with one point for each batch size.

        The latency is p99 if every row has one with a closed interval, and otherwise the median.
        """
        for title, settings in _by_batch([row for row in rows if _step(row)]):
            by_p99 = all(_p99(row) for same in settings.values() for row in same)
            series = self._series(settings, partial(_throughput_points, by_p99=by_p99))
            if any(len(each.points) > 1 for each in series):
                latency = "p99" if by_p99 else "median"
                x_axis = Axis(f"{latency} ms per batch; points are batch sizes", is_log=True)
                unit = _unit(next(iter(settings.values()))[0])
                y_axis = Axis(f"{unit} per second", from_zero=True)
                yield from _overlaid(title, x_axis, y_axis, series)

    def scaling(self, rows: list[Row]) -> Iterator[Element]:
        """Total throughput and scaling efficiency against the number of replicas."""
        x_axis = Axis("replicas", is_count=True)
        curves = {"total samples per second": _total_rates, "scaling efficiency, %": _efficiencies}
        for title, settings in _by_replicas([row for row in rows if row.is_ranked]):
            for measure, points_of in curves.items():
                series = [x for x in self._series(settings, points_of) if len(x.points) > 1]
                y_axis = Axis(measure, from_zero=True)
                yield from _overlaid(f"{title}: scaling", x_axis, y_axis, series)

    def training(self, groups: list[Group]) -> Iterator[Element]:
        """The training loss, and the test accuracy by step and by time."""
        cells = {
            group.label: trained
            for group in groups
            if (trained := [row for row in group.rows if row.training and row.training.losses])
        }
        steps, seconds = Axis("step"), Axis("seconds of training", from_zero=True)
        accuracy = Axis("top-1, %")
        for title, x_axis, y_axis, points_of, marker in (
            ("training loss", steps, Axis("loss", is_log=True), _losses, 0),
            ("test accuracy", steps, accuracy, partial(_accuracies, by_time=False), 2.5),
            ("time to accuracy", seconds, accuracy, partial(_accuracies, by_time=True), 2.5),
        ):
            series = self._series(cells, points_of, marker=marker)
            yield from _overlaid(f"{groups[0].rows[0].model}: {title}", x_axis, y_axis, series)

    def memory(self, rows: list[Row]) -> Iterator[Element]:
        """Peak memory against batch size."""
        where = "the host" if rows[0].device == "cpu" else "the GPU"
        axes = Axis("batch size", is_count=True), Axis(f"peak MB on {where}", from_zero=True)
        for title, settings in _by_batch(rows):
            yield from _overlaid(f"{title}: memory", *axes, self._series(settings, _memory_points))

    def parity(self, rows: list[Row]) -> Iterator[Element]:
        """Each node's worst error in any cell, relative to the error allowed."""
        for mode, same in grouped(rows, lambda row: row.mode).items():
            # `node_shares` has each node's worst error, divided by its bound.
            names = dict.fromkeys(name for row in same for name in row.parity.node_shares)
            points_of = partial(_node_points, list(names))
            if series := self._series({"": same}, points_of, has_line=False, marker=2.2):
                bound = Series("bound", "#c00000", [Point(1, 1), Point(len(names), 1)], marker=0)
                axes = Axis("node, in graph order"), Axis("error / allowed error", is_log=True)
                yield plot(f"Parity of each node ({mode})", *axes, [*series, bound])


def _overlaid(title: str, x_axis: Axis, y_axis: Axis, series: list[Series]) -> Iterator[Element]:
    """Draw the series on one chart, or on several with the same axes if line styles run out."""
    points = [point for each in series for point in each.points]
    if not points:
        return
    xs = [value for point in points for value in (point.x, *(point.x_range or ()))]
    ys = [value for point in points for value in (point.y, *(point.y_range or ()))]
    x_axis = replace(x_axis, includes=(min(xs), max(xs)))
    y_axis = replace(y_axis, includes=(min(ys), max(ys)))
    settings = list(dict.fromkeys(each.setting for each in series))
    for start in range(0, len(settings), len(DASHES)):
        shown = settings[start : start + len(DASHES)]
        yield plot(title, x_axis, y_axis, [each for each in series if each.setting in shown])


def _step(row: Row) -> Phase | None:
    """The times of a whole step, if the row is ranked."""
    return (row.phases or {}).get(PHASES[row.mode][-1]) if row.is_ranked else None


def _p99(row: Row) -> Percentile | None:
    """The row's p99, if both ends of its interval are known."""
    step = _step(row)
    p99 = (step.percentiles or {}).get("p99") if step else None
    return p99 if p99 and None not in p99.ci_ms else None


def _losses(rows: list[Row]) -> list[Point]:
    """The loss curve of one backend in one cell. In a long run, neighbouring steps are averaged."""
    losses = rows[0].training.losses if rows[0].training else []
    width = 1 + len(losses) // _MAX_LOSSES
    parts = {start: losses[start : start + width] for start in range(0, len(losses), width)}
    return [Point(start + (len(x) + 1) / 2, max(fmean(x), _MIN_LOSS)) for start, x in parts.items()]


def _accuracies(rows: list[Row], by_time: bool) -> list[Point]:
    """Top-1 test accuracy at each evaluation (`milestones`), by step or by seconds of training."""
    milestones = rows[0].training.milestones if rows[0].training else []
    elapsed = accumulate(each.train.seconds for each in milestones)
    points = []
    for each, seconds in zip(milestones, elapsed, strict=True):
        if each.test:
            tip = f"step {each.step:,}: {each.test.top1:.2%}"
            points.append(Point(seconds if by_time else each.step, 100 * each.test.top1, tip=tip))
    return points


def _quantiles(rows: list[Row]) -> list[Point]:
    step = _step(rows[0])
    samples = sorted(sample for each in step.samples_ms for sample in each) if step else []
    if len(samples) < _MIN_LATENCY_SAMPLES:
        return []
    return [Point(samples[round(share * (len(samples) - 1))], 100 * share) for share in _QUANTILES]


def _by_other_settings(rows: list[Row], *names: str) -> Iterator[tuple[str, _RowsBySetting]]:
    """For each mode, yield a title, and its rows by the settings other than these that vary."""
    others = [name for name in varying(rows) if name not in names] if rows else []
    for mode, same in grouped(rows, lambda row: row.mode).items():
        title = f"{same[0].model}, {PHASES[mode][-1]}"
        yield title, grouped(same, lambda row: describe_settings(row, others))


def _by_batch(rows: list[Row]) -> Iterator[tuple[str, _RowsBySetting]]:
    """Group the rows that differ only in batch size, each group sorted by it."""
    return _by_other_settings(sorted(rows, key=lambda row: row.batch_size), "batch_size")


def _by_replicas(rows: list[Row]) -> Iterator[tuple[str, _RowsBySetting]]:
    """Like `_by_batch`, for the replica count.

    Each `--variable-update` method gets a group, with the single-replica rows as its baseline.
    """
    ordered = sorted(rows, key=lambda row: row.replicas)
    for title, settings in _by_other_settings(ordered, "replicas", "update"):
        found = {}
        for setting, same in settings.items():
            alone = [row for row in same if not row.scaling]
            several = [row for row in same if row.scaling]
            for update, own in grouped(several, lambda x: describe_settings(x, ["update"])).items():
                found[", ".join(filter(None, (setting, update)))] = alone + own
        yield title, found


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


def _unit(row: Row) -> str:
    return "tokens" if row.new_tokens else "samples"


def _throughput_points(rows: list[Row], by_p99: bool = False) -> list[Point]:
    points = []
    for row in rows:
        if not (phase := _step(row)):
            continue
        ms, interval, rate = phase.median_ms, phase.ci_ms, phase.samples_per_second
        rates = interval and [rate * ms / end for end in interval]
        if by_p99 and (p99 := _p99(row)):
            ms, interval = p99.ms, [*filter(None, p99.ci_ms)]
        tip = f"{row.label}, batch {row.batch_size}: {figure(ms)} ms, {figure(rate)} {_unit(row)}/s"
        points.append(Point(ms, rate, str(row.batch_size), tip, interval, rates))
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
