"""Which charts a model's rows make."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, cycle
from statistics import fmean
from xml.etree.ElementTree import Element

from samegraph.enums import PHASES
from samegraph.reports.charts import Axis, Point, Series, bars, plot
from samegraph.results.measures import Memory, Training
from samegraph.results.records import Phase, Row
from samegraph.tables.formatting import figure, reach
from samegraph.tables.grouping import STEP_PHASES, Group, described, grouped, timed, varying

# Okabe and Ito's, which the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#444444", "#b8a800")
_SHARES = (0, 0.01, 0.02, *(step / 20 for step in range(1, 20)), 0.98, 0.99, 0.999, 1)
_LEAST_FOR_DISTRIBUTION, _MOST_NODES, _LEAST_SHARE = 10, 400, 1e-4
_MOST_LOSSES, _LEAST_LOSS = 150, 1e-6


class Plots:
    """A backend has one colour throughout."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._colours = dict(zip(dict.fromkeys(row.label for row in rows), cycle(_COLOURS)))

    def rankings(self, group: Group) -> Iterator[Element]:
        for name in PHASES[group.mode]:
            series = [
                Series(
                    f"{x.rank or ''}{'=' * x.tied} {row.label}", self._colours[row.label], [_bar(x)]
                )
                for row, x in timed(group, name)
            ]
            if series:
                yield bars(group.heading(name), "median ms, with its 95% interval", series)

    def distributions(self, group: Group) -> Iterator[Element]:
        for name in STEP_PHASES:
            series = [
                Series(row.label, self._colours[row.label], _quantiles(phase), marker=0)
                for row, phase in timed(group, name)
                if sum(map(len, phase.samples_ms)) >= _LEAST_FOR_DISTRIBUTION
            ]
            if series:
                axes = Axis("ms", is_log=True), Axis("% of calls at most this long")
                yield plot(f"{group.heading(name)}: single calls", *axes, series)

    def throughputs(self, rows: list[Row]) -> Iterator[Element]:
        for title, backends in _by_batch([row for row in rows if row.is_ranked]):
            series = [
                Series(label, self._colours[label], points)
                for label, same in backends.items()
                if (points := [point for row in same for point in _step(row)])
            ]
            if any(len(each.points) > 1 for each in series):
                axes = (
                    Axis("ms per batch; points are batch sizes", True),
                    Axis("samples per second", from_zero=True),
                )
                yield plot(title, *axes, series)

    def scalings(self, rows: list[Row]) -> Iterator[Element]:
        across = Axis("replicas", is_count=True)
        for title, backends in _by_replicas([row for row in rows if row.is_ranked]):
            for measure, points_of in (
                ("samples per second, in all", _total_rates),
                ("efficiency against one replica, %", _efficiencies),
            ):
                series = [
                    Series(label, self._colours[label], points)
                    for label, same in backends.items()
                    if len(points := points_of(same)) > 1
                ]
                if series:
                    yield plot(f"{title}: scaling", across, Axis(measure, from_zero=True), series)

    def curves(self, group: Group) -> Iterator[Element]:
        courses = {x.label: x.training for x in group.rows if x.training and x.training.losses}
        for title, axes, points_of, marker in (
            ("training loss", (Axis("step"), Axis("loss", is_log=True)), _losses, 0),
            (
                "test accuracy",
                (Axis("step"), Axis("top-1, %")),
                partial(_accuracies, by_time=False),
                2.5,
            ),
            (
                "time to accuracy",
                (Axis("seconds of training", from_zero=True), Axis("top-1, %")),
                partial(_accuracies, by_time=True),
                2.5,
            ),
        ):
            series = [
                Series(label, self._colours[label], points, marker=marker)
                for label, training in courses.items()
                if (points := points_of(training))
            ]
            if series:
                yield plot(group.heading(f"{group.rows[0].model}: {title}"), *axes, series)

    def memories(self, rows: list[Row]) -> Iterator[Element]:
        for title, backends in _by_batch(rows):
            series = [
                Series(label, self._colours[label], points)
                for label, same in backends.items()
                if (points := _memory_points(same))
            ]
            if series:
                where = "the host" if rows[0].device == "cpu" else "the card"
                axes = Axis("batch size"), Axis(f"peak MB on {where}", from_zero=True)
                yield plot(f"{title}: memory", *axes, series)

    def parities(self, rows: list[Row]) -> Iterator[Element]:
        """Each node's worst error in any cell."""
        for mode, same in grouped(rows, lambda row: row.mode).items():
            names = dict.fromkeys(name for row in same for name in row.parity.node_shares)
            series = [
                Series(label, self._colours[label], points, has_line=False, marker=2.2)
                for label, own in grouped(same, lambda row: row.label).items()
                if (points := _node_points(list(names), own))
            ]
            if series:
                bound = Series("bound", "#c00000", [Point(1, 1), Point(len(names), 1)], marker=0)
                axes = Axis("node, in the graph's order"), Axis("error over error allowed", True)
                yield plot(f"Parity of each node ({mode})", *axes, [*series, bound])


def _bar(phase: Phase) -> Point:
    label = f"{figure(phase.median_ms)} {reach(phase.median_ms, phase.ci_ms)}"
    return Point(phase.median_ms, 0, label, x_range=phase.ci_ms)


def _losses(training: Training) -> list[Point]:
    """In a long run, the means of a few neighbours."""
    losses, width = training.losses, 1 + len(training.losses) // _MOST_LOSSES
    parts = ((start, losses[start : start + width]) for start in range(0, len(losses), width))
    return [
        Point(start + (len(part) + 1) / 2, max(fmean(part), _LEAST_LOSS)) for start, part in parts
    ]


def _accuracies(training: Training, by_time: bool) -> list[Point]:
    elapsed = accumulate(each.train.seconds for each in training.milestones)
    return [
        Point(
            seconds if by_time else x.step,
            100 * x.test.top1,
            tip=f"step {x.step:,}: {x.test.top1:.2%}",
        )
        for x, seconds in zip(training.milestones, elapsed, strict=True)
        if x.test
    ]


def _quantiles(phase: Phase) -> list[Point]:
    samples = sorted(sample for each in phase.samples_ms for sample in each)
    return [Point(samples[round(share * (len(samples) - 1))], 100 * share) for share in _SHARES]


def _by_batch(rows: list[Row]) -> Iterator[tuple[str, dict[str, list[Row]]]]:
    """The rows that differ only in batch size, in that order and by backend."""
    others = [name for name in varying(rows) if name != "batch_size"] if rows else []
    ordered = sorted(rows, key=lambda row: row.batch_size)
    for (mode, rest), same in grouped(ordered, lambda x: (x.mode, described(x, others))).items():
        title = ", ".join(filter(None, (same[0].model, PHASES[mode][-1], rest)))
        yield title, grouped(same, lambda row: row.label)


def _by_replicas(rows: list[Row]) -> Iterator[tuple[str, dict[str, list[Row]]]]:
    """The rows that differ only in their replicas. One alone belongs to each way of updating."""
    others = [name for name in varying(rows) if name not in ("replicas", "update")] if rows else []
    ordered = sorted(rows, key=lambda row: row.replicas)
    for (mode, rest), same in grouped(ordered, lambda x: (x.mode, described(x, others))).items():
        alone, several = ([x for x in same if bool(x.scaling) == kind] for kind in (False, True))
        for update, own in grouped(several, lambda x: described(x, ["update"])).items():
            title = ", ".join(filter(None, (same[0].model, PHASES[mode][-1], rest, update)))
            yield title, grouped(alone + own, lambda row: row.label)


def _total_rates(rows: list[Row]) -> list[Point]:
    """Without a row of one replica, the one that the first was measured against stands in."""
    points = [
        Point(row.replicas, x.y, "", f"{row.label}: {figure(x.y)}", [row.replicas] * 2, x.y_range)
        for row in rows
        for x in _step(row)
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


def _step(row: Row) -> Iterator[Point]:
    if phase := (row.phases or {}).get(PHASES[row.mode][-1]):
        ms, rate = phase.median_ms, phase.samples_per_second
        tip = f"{row.label}, batch {row.batch_size}: {figure(ms)} ms, {figure(rate)} samples/s"
        rates = phase.ci_ms and [rate * ms / end for end in phase.ci_ms]
        yield Point(ms, rate, str(row.batch_size), tip, phase.ci_ms, rates)


def _memory_points(rows: list[Row]) -> list[Point]:
    readings: dict[int, Memory] = {}
    for row in rows:
        probes = row.max_batch.probes if row.max_batch else {}
        readings |= {int(size): each for size, each in probes.items() if size.isdecimal()}
        readings |= {row.batch_size: row.memory} if row.memory else {}
    on_host = rows[0].device == "cpu"
    peaks = {
        k: x.host_bytes if on_host else x.card_bytes or x.allocator_bytes
        for k, x in readings.items()
    }
    return [
        Point(size, peak / 1e6, tip=f"{rows[0].label}, batch {size}: {figure(peak, 1e6)} MB")
        for size, peak in sorted(peaks.items())
        if peak is not None
    ]


def _node_points(names: list[str], rows: list[Row]) -> list[Point]:
    """In a long graph, only the worst of each few neighbours."""
    worst: dict[str, float] = {}
    for name, share in (pair for row in rows for pair in row.parity.node_shares.items()):
        worst[name] = max(share, worst.get(name, 0))
    known = [(worst[name], place, name) for place, name in enumerate(names, 1) if name in worst]
    step = 1 + len(known) // _MOST_NODES
    chosen = (max(known[start : start + step]) for start in range(0, len(known), step))
    return [
        Point(place, max(share, _LEAST_SHARE), tip=f"{name}: {share:.2g} of its bound")
        for share, place, name in chosen
    ]
