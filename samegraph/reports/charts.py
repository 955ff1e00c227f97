"""Draws charts as SVG, without a plotting library: a page holds thousands, and has no script."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from samegraph.reports.markup import add

CHART_WIDTH = 520
_INK, _FAINT, _GRID = "#1c2430", "#5b6675", "#e3e7ed"
_LEFT, _RIGHT, _PLOT_HEIGHT = 62, 18, 220
_CHAR_WIDTH = 7.0  # roughly, in pixels, for a wide font such as DejaVu Sans


@dataclass(frozen=True)
class Point:
    """A data point. `label` is drawn beside it, `tip` is its tooltip, the ranges are error bars."""

    x: float
    y: float
    label: str = ""
    tip: str = ""
    x_range: Sequence[float] | None = None
    y_range: Sequence[float] | None = None


@dataclass(frozen=True)
class Series:
    """One line or set of points. `marker` is a point's radius, and 0 draws none."""

    name: str
    colour: str
    points: list[Point]
    has_line: bool = True
    marker: float = 3


@dataclass(frozen=True)
class Axis:
    """An axis's title and scale. With `is_count`, ticks are whole numbers."""

    title: str
    is_log: bool = False
    from_zero: bool = False
    is_count: bool = False


class _Scale:
    """Maps an axis's values to pixels between `start` and `end`."""

    def __init__(self, axis: Axis, values: Iterable[float], start: float, end: float) -> None:
        self._is_log, self._start, self._end = axis.is_log, start, end
        self._min_step = 1.0 if axis.is_count else 0.0
        shown = [*map(self._transformed, values)]
        if axis.from_zero:
            shown.append(0)
        low, high = min(shown), max(shown)
        margin = 0.04 * (high - low) or 0.1 * abs(high) or 1
        self._low = low if axis.from_zero else low - margin
        self._high = high + margin

    def _transformed(self, value: float) -> float:
        return math.log10(max(value, 1e-30)) if self._is_log else value

    def __call__(self, value: float) -> float:
        share = (self._transformed(value) - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)

    def ticks(self) -> list[float]:
        low, high = self._low, self._high
        if self._is_log and high - low > 0.8:
            steps = (1, 2, 5) if high - low < 3 else (1,)
            powers = range(math.floor(low), math.ceil(high) + 1, 1 + int((high - low) / 8))
            marks = (step * 10.0**power for power in powers for step in steps)
            return [mark for mark in marks if low <= math.log10(mark) <= high]
        low, high = (10**low, 10**high) if self._is_log else (low, high)
        unit = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(unit * x for x in (1, 2, 5, 10) if (high - low) / (unit * x) <= 6.01)
        step = max(step, self._min_step)
        return [step * x for x in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _canvas(title: str, height: float) -> Element:
    svg = Element("svg", viewBox=f"0 0 {CHART_WIDTH} {height}")
    svg.attrib |= {"width": str(CHART_WIDTH), "height": str(height)}
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12", "fill": _FAINT, "role": "img"}
    add(svg, "title", title)
    add(svg, "rect", width=CHART_WIDTH, height=height, fill="white")
    add(svg, "text", _truncated(title, 58), x=8, y=18, fill=_INK, font_size=13, font_weight="bold")
    return svg


def _truncated(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _x_axis(svg: Element, scale: _Scale, title: str, top: float, bottom: float) -> None:
    ticks = scale.ticks()
    add(svg, "path", d="".join(f"M{scale(x):.1f} {top}V{bottom}" for x in ticks), stroke=_GRID)
    for tick in ticks:
        add(svg, "text", _tick(tick), x=scale(tick), y=bottom + 15, text_anchor="middle")
    add(svg, "text", title, x=(CHART_WIDTH + _LEFT) // 2, y=bottom + 32, text_anchor="middle")


def plot(title: str, x_axis: Axis, y_axis: Axis, series: Sequence[Series]) -> Element:
    """Draw a line or scatter chart, with a legend."""
    legend_positions = []
    left, line = 8.0, 38
    for each in series:
        width = 28 + _CHAR_WIDTH * len(_truncated(each.name, 40))
        if left + width > CHART_WIDTH:
            left, line = 8.0, line + 16
        legend_positions.append((left, line))
        left += width
    top = line + 14
    bottom = top + _PLOT_HEIGHT
    points = [point for each in series for point in each.points]
    xs = (value for point in points for value in (point.x, *(point.x_range or ())))
    ys = (value for point in points for value in (point.y, *(point.y_range or ())))
    x, y = _Scale(x_axis, xs, _LEFT, CHART_WIDTH - _RIGHT), _Scale(y_axis, ys, bottom, top)
    svg = _canvas(title, bottom + 42)
    _x_axis(svg, x, x_axis.title, top, bottom)
    grid_lines = "".join(f"M{_LEFT} {y(tick):.1f}H{CHART_WIDTH - _RIGHT}" for tick in y.ticks())
    add(svg, "path", d=grid_lines, stroke=_GRID)
    for tick in y.ticks():
        add(svg, "text", _tick(tick), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
    rotation = f"translate(14 {(top + bottom) // 2}) rotate(-90)"
    add(svg, "text", y_axis.title, transform=rotation, text_anchor="middle")
    for each, (left, line) in zip(series, legend_positions, strict=True):
        add(svg, "rect", x=left, y=line - 9, width=10, height=10, rx=2, fill=each.colour)
        add(svg, "text", _truncated(each.name, 40), x=left + 14, y=line, fill=_INK)
        _draw(add(svg, "g", fill=each.colour), each, x, y)
    return svg


def _draw(group: Element, series: Series, x: _Scale, y: _Scale) -> None:
    if series.has_line:
        corners = " ".join(f"{x(point.x):.1f},{y(point.y):.1f}" for point in series.points)
        add(group, "polyline", points=corners, fill="none", stroke=series.colour, stroke_width=1.6)
    if not series.marker:
        return
    for point in series.points:
        across, up = x(point.x), y(point.y)
        if point.x_range and point.y_range:
            bars = f"M{x(point.x_range[0]):.1f} {up:.1f}H{x(point.x_range[1]):.1f}"
            bars += f"M{across:.1f} {y(point.y_range[0]):.1f}V{y(point.y_range[1]):.1f}"
            add(group, "path", d=bars, stroke=series.colour, opacity="0.45")
        add(add(group, "circle", cx=across, cy=up, r=series.marker), "title", point.tip)
        if point.label:
            add(group, "text", point.label, x=across + 4, y=up - 5, font_size=10)


def bars(title: str, unit: str, series: Sequence[Series]) -> Element:
    """Draw a horizontal bar chart. Each series has one point, whose `x` is its bar's length."""
    top, pitch = 30, 22
    names = [_truncated(each.name, 26) for each in series]
    bottom = top + pitch * len(series)
    left = 16 + _CHAR_WIDTH * max(map(len, names))
    points = [each.points[0] for each in series]
    values = (value for point in points for value in (point.x, *(point.x_range or ())))
    x = _Scale(Axis(unit, from_zero=True), values, left, CHART_WIDTH - 90)
    svg = _canvas(title, bottom + 42)
    _x_axis(svg, x, unit, top, bottom)
    for index, (each, name, point) in enumerate(zip(series, names, points, strict=True)):
        middle = top + pitch * index + pitch // 2
        add(svg, "text", name, x=8, y=middle + 4, fill=_INK)
        add(svg, "rect", x=left, y=middle - 7, width=x(point.x) - left, height=14, fill=each.colour)
        low, high = map(x, point.x_range or (point.x, point.x))
        if point.x_range:
            ends = "".join(f"M{end:.1f} {middle - 4}v8" for end in (low, high))
            add(svg, "path", d=f"M{low:.1f} {middle}H{high:.1f}{ends}", stroke=_INK)
        add(svg, "text", point.label, x=high + 6, y=middle + 4)
    return svg
