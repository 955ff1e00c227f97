"""Lays out the plot of a model's times: each backend, phase and cell, on one shared axis.

The page draws it in HTML rather than SVG, so that its text keeps its size on a narrow screen.
Positions are percentages of the axis's length.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samegraph.enums import Mode
from samegraph.reports.plots.charts import Axis, Scale, tick_label
from samegraph.tables.formatting import figure, plus_minus
from samegraph.tables.grouping import Group
from samegraph.tables.ranks import RankedTime, ranked_times

# If the longest time is more than this many times the shortest, the axis is logarithmic.
_MAX_LINEAR_SPAN = 30
_MAX_TICKS = 7


@dataclass(frozen=True)
class Bar:
    """One backend's time. `end` is the position of its median, and `interval` that of its ends."""

    rank: str
    label: str
    colour: str
    text: str
    end: float
    interval: Sequence[float]


@dataclass(frozen=True)
class TimesPlot:
    """Bars under headings. A logarithmic axis has no zero, so its bars are drawn as dots."""

    groups: list[tuple[str, list[Bar]]]
    ticks: list[tuple[float, str]]
    is_log: bool


def times_plot(
    groups: list[Group], phases: Mapping[Mode, Sequence[str]], colours: Mapping[str, str]
) -> TimesPlot | None:
    """Plot these phases of each mode's cells. None if they have no ranked time."""
    headed = [
        (group.heading(name), times)
        for group in groups
        for name in phases[group.mode]
        if (times := ranked_times(group, name))
    ]
    if not headed:
        return None
    plotted = [each.phase for _, times in headed for each in times]
    medians = [phase.median_ms for phase in plotted]
    is_log = max(medians) > _MAX_LINEAR_SPAN * min(medians)
    values = medians + [end for phase in plotted for end in phase.ci_ms or ()]
    scale = Scale(Axis("ms", is_log=is_log, from_zero=not is_log), values, 0, 100)
    ticks = scale.ticks()
    # A logarithmic axis has three ticks to a decade. If that is too many, keep one.
    ticks = ticks if len(ticks) <= _MAX_TICKS else ticks[::3]
    return TimesPlot(
        [(heading, [_bar(x, scale, colours) for x in times]) for heading, times in headed],
        [(scale(tick), tick_label(tick)) for tick in ticks],
        is_log,
    )


def _bar(time: RankedTime, scale: Scale, colours: Mapping[str, str]) -> Bar:
    ms, interval, label = time.phase.median_ms, time.phase.ci_ms, time.row.label
    text = f"{figure(ms)} ms" + (f" ({plus_minus(ms, interval)})" if interval else "")
    return Bar(time.rank, label, colours[label], text, scale(ms), [*map(scale, interval or ())])
