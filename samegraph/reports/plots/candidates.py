"""Plots the speed-up of each new model of a comparison against its error."""

from itertools import cycle
from xml.etree.ElementTree import Element

from samegraph.reports.comparison_tables import candidate_names, worst_output
from samegraph.reports.plots.charts import Axis, Point, Series, plot
from samegraph.reports.plots.curves import COLOURS
from samegraph.results.comparison import Comparison

# A logarithmic axis cannot show equal outputs, so they are drawn at about float32's rounding.
_LEAST_ERROR = 1e-7


def speed_against_error(comparison: Comparison) -> list[Element]:
    """One chart with a point for each new model on each backend, or none without outputs."""
    points: dict[str, list[Point]] = {}
    for name, candidate in zip(candidate_names(comparison), comparison.candidates, strict=True):
        if (worst := worst_output(candidate)) is None:
            continue
        error = max(worst.relative_error or 0, _LEAST_ERROR)
        errors = worst.intervals.get("relative_error", [error, error])
        for change in candidate.speed:
            speed_ups = [1 / end for end in reversed(change.ratio_ci or [change.ratio] * 2)]
            tip = f"{candidate.new}: {1 / change.ratio:.2f}x, relative error {error:.3g}"
            point = Point(error, 1 / change.ratio, name, tip, errors, speed_ups)
            points.setdefault(change.backend, []).append(point)
    series = [
        Series(backend, colour, own, has_line=False, marker=4)
        for (backend, own), colour in zip(points.items(), cycle(COLOURS))
    ]
    x_axis = Axis("relative error of the worst output", is_log=True)
    y_axis = Axis("speed-up over the old model", from_zero=True, includes=[1])
    return [plot("Speed against error", x_axis, y_axis, series)] if series else []
