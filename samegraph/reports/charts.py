"""Charts as SVG. They are written directly: a page holds thousands, and must need no script."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from samegraph.reports.markup import add

CHART_WIDTH = 520
_INK, _FAINT, _GRID = "#1c2430", "#5b6675", "#e3e7ed"
_LEFT, _RIGHT, _PLOT_HEIGHT = 62, 18, 220
_LETTER = 7.0  # about the width of one in pixels, in a wide font such as DejaVu Sans


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""
    tip: str = ""
    x_range: Sequence[float] | None = None
    y_range: Sequence[float] | None = None


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: list[Point]
    has_line: bool = True
    marker: float = 3


@dataclass(frozen=True)
class Axis:
    title: str
    is_log: bool = False
    from_zero: bool = False
    is_count: bool = False


class _Scale:
    def __init__(self, axis: Axis, values: Iterable[float], start: float, end: float) -> None:
        self._is_log, self._start, self._end = axis.is_log, start, end
        self._least_step = float(axis.is_count)
        shown = [*map(self._warped, values), *[0] * axis.from_zero]
        low, high = min(shown), max(shown)
        margin = 0.04 * (high - low) or 0.1 * abs(high) or 1
        self._low, self._high = low - margin * (not axis.from_zero), high + margin

    def _warped(self, value: float) -> float:
        return math.log10(max(value, 1e-30)) if self._is_log else value

    def __call__(self, value: float) -> float:
        share = (self._warped(value) - self._low) / (self._high - self._low)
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
        step = max(step, self._least_step)
        return [step * x for x in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tick(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _canvas(title: str, height: float) -> Element:
    looks = {"font-family": "sans-serif", "font-size": "12", "fill": _FAINT, "role": "img"}
    size = {
        "viewBox": f"0 0 {CHART_WIDTH} {height}",
        "width": str(CHART_WIDTH),
        "height": str(height),
    }
    svg = Element("svg", size | looks)
    add(svg, "title", title)
    add(svg, "rect", width=CHART_WIDTH, height=height, fill="white")
    add(svg, "text", _cut(title, 58), x=8, y=18, fill=_INK, font_size=13, font_weight="bold")
    return svg


def _cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"…{text[1 - letters :]}"


def _x_axis(svg: Element, scale: _Scale, title: str, top: float, bottom: float) -> None:
    ticks = scale.ticks()
    add(svg, "path", d="".join(f"M{scale(x):.1f} {top}V{bottom}" for x in ticks), stroke=_GRID)
    for tick in ticks:
        add(svg, "text", _tick(tick), x=scale(tick), y=bottom + 15, text_anchor="middle")
    add(svg, "text", title, x=(CHART_WIDTH + _LEFT) // 2, y=bottom + 32, text_anchor="middle")


def plot(title: str, x_axis: Axis, y_axis: Axis, series: Sequence[Series]) -> Element:
    places, left, line = [], 8.0, 38
    for each in series:
        width = 28 + _LETTER * len(_cut(each.name, 40))
        left, line = (left, line) if left + width <= CHART_WIDTH else (8.0, line + 16)
        places.append((left, line))
        left += width
    top, points = line + 14, [point for each in series for point in each.points]
    bottom = top + _PLOT_HEIGHT
    xs = (value for point in points for value in (point.x, *(point.x_range or ())))
    ys = (value for point in points for value in (point.y, *(point.y_range or ())))
    x, y = _Scale(x_axis, xs, _LEFT, CHART_WIDTH - _RIGHT), _Scale(y_axis, ys, bottom, top)
    svg = _canvas(title, bottom + 42)
    _x_axis(svg, x, x_axis.title, top, bottom)
    rules = "".join(f"M{_LEFT} {y(tick):.1f}H{CHART_WIDTH - _RIGHT}" for tick in y.ticks())
    add(svg, "path", d=rules, stroke=_GRID)
    for tick in y.ticks():
        add(svg, "text", _tick(tick), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
    turned = f"translate(14 {(top + bottom) // 2}) rotate(-90)"
    add(svg, "text", y_axis.title, transform=turned, text_anchor="middle")
    for each, (left, line) in zip(series, places, strict=True):
        add(svg, "rect", x=left, y=line - 9, width=10, height=10, rx=2, fill=each.colour)
        add(svg, "text", _cut(each.name, 40), x=left + 14, y=line, fill=_INK)
        _draw(add(svg, "g", fill=each.colour), each, x, y)
    return svg


def _draw(group: Element, series: Series, x: _Scale, y: _Scale) -> None:
    if series.has_line:
        corners = " ".join(f"{x(point.x):.1f},{y(point.y):.1f}" for point in series.points)
        add(group, "polyline", points=corners, fill="none", stroke=series.colour, stroke_width=1.6)
    for point in series.points if series.marker else ():
        across, up = x(point.x), y(point.y)
        if point.x_range and point.y_range:
            bars = f"M{x(point.x_range[0]):.1f} {up:.1f}H{x(point.x_range[1]):.1f}"
            bars += f"M{across:.1f} {y(point.y_range[0]):.1f}V{y(point.y_range[1]):.1f}"
            add(group, "path", d=bars, stroke=series.colour, opacity="0.45")
        add(add(group, "circle", cx=across, cy=up, r=series.marker), "title", point.tip)
        if point.label:
            add(group, "text", point.label, x=across + 4, y=up - 5, font_size=10)


def bars(title: str, unit: str, series: Sequence[Series]) -> Element:
    """One bar for each series' only point: `x`, with its range, and the label after it."""
    top, pitch, names = 30, 22, [_cut(each.name, 26) for each in series]
    bottom, left = top + pitch * len(series), 16 + _LETTER * max(map(len, names))
    points = [each.points[0] for each in series]
    values = (value for point in points for value in (point.x, *(point.x_range or ())))
    x, svg = (
        _Scale(Axis(unit, from_zero=True), values, left, CHART_WIDTH - 90),
        _canvas(title, bottom + 42),
    )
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
