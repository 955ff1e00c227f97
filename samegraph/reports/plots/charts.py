"""Draws charts as SVG, without a plotting library: a page holds thousands, and has no script."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from samegraph.reports.plots.markup import add

CHART_WIDTH = 440
DASHES = ("", "7 3", "2 3", "9 3 2 3")
"""The line styles that tell settings apart, as SVG dash arrays."""
# The page overrides these colours in dark mode, by the classes `paper`, `ink` and `grid`.
_INK, _FAINT, _GRID = "#1c2430", "#5b6675", "#e3e7ed"
_LEFT, _RIGHT, _PLOT_HEIGHT = 70, 18, 230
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
    setting: str = ""
    """What sets it apart from other series of the same name. Each setting has a line style."""


@dataclass(frozen=True)
class Axis:
    """An axis's title and scale. With `is_count`, ticks are whole numbers."""

    title: str
    is_log: bool = False
    from_zero: bool = False
    is_count: bool = False
    includes: Sequence[float] = ()
    """Values that its range must cover besides the data's, so that plots can share it."""


class Scale:
    """Maps an axis's values to positions between `start` and `end`."""

    def __init__(self, axis: Axis, values: Iterable[float], start: float, end: float) -> None:
        self._is_log, self._start, self._end = axis.is_log, start, end
        self._min_step = 1.0 if axis.is_count else 0.0
        shown = [*map(self._transformed, (*values, *axis.includes))]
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
        """Round values within the axis's range."""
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


def tick_label(value: float) -> str:
    """The text of a tick."""
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= max(unit, 1e5):
            return f"{value / unit:g}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _canvas(title: str, height: float) -> Element:
    svg = Element("svg", viewBox=f"0 0 {CHART_WIDTH} {height}")
    svg.attrib |= {"width": str(CHART_WIDTH), "height": str(height)}
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12", "fill": _FAINT, "role": "img"}
    add(svg, "title", title)
    add(svg, "rect", width=CHART_WIDTH, height=height, fill="white", class_="paper")
    _add_label(svg, _truncated(title, 52), 8, 18).set("font-weight", "bold")
    return svg


def _add_label(svg: Element, text: str, x: float, y: float) -> Element:
    return add(svg, "text", text, x=x, y=y, fill=_INK, class_="ink")


def _truncated(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _x_axis(svg: Element, scale: Scale, title: str, top: float, bottom: float) -> None:
    ticks = scale.ticks()
    grid_lines = "".join(f"M{scale(x):.1f} {top}V{bottom}" for x in ticks)
    add(svg, "path", d=grid_lines, stroke=_GRID, class_="grid")
    for tick in ticks:
        add(svg, "text", tick_label(tick), x=scale(tick), y=bottom + 15, text_anchor="middle")
    add(svg, "text", title, x=(CHART_WIDTH + _LEFT) // 2, y=bottom + 32, text_anchor="middle")


def _legend(colours: dict[str, str], dashes: dict[str, str]) -> tuple[Element, int]:
    """A key to the series' colours, and below it to their line styles. Also gives its last line."""
    legend = Element("g")
    line = 22
    for styles in filter(None, (colours, dashes)):
        left, line = 8.0, line + 16
        for name, style in styles.items():
            text = _truncated(name, 50)
            width = 38 + _CHAR_WIDTH * len(text)
            if left > 8 and left + width > CHART_WIDTH:
                left, line = 8.0, line + 16
            sample = add(legend, "path", d=f"M{left:.1f} {line - 4}h22")
            if styles is colours:
                sample.attrib |= {"stroke": style, "stroke-width": "5"}
            else:
                sample.attrib |= {"stroke": "#888", "stroke-width": "1.6"}
                sample.set("stroke-dasharray", style or "none")
            _add_label(legend, text, left + 26, line)
            left += width
    return legend, line


def plot(title: str, x_axis: Axis, y_axis: Axis, series: Sequence[Series]) -> Element:
    """Draw a line or scatter chart, with a legend. It has at most one setting per line style."""
    dashes = dict(zip(dict.fromkeys(each.setting for each in series), DASHES, strict=False))
    named_dashes = {setting: dash for setting, dash in dashes.items() if setting}
    legend, last_line = _legend({each.name: each.colour for each in series}, named_dashes)
    top = last_line + 18
    bottom = top + _PLOT_HEIGHT
    points = [point for each in series for point in each.points]
    xs = (value for point in points for value in (point.x, *(point.x_range or ())))
    ys = (value for point in points for value in (point.y, *(point.y_range or ())))
    x, y = Scale(x_axis, xs, _LEFT, CHART_WIDTH - _RIGHT), Scale(y_axis, ys, bottom, top)
    svg = _canvas(title, bottom + 42)
    _x_axis(svg, x, x_axis.title, top, bottom)
    grid_lines = "".join(f"M{_LEFT} {y(tick):.1f}H{CHART_WIDTH - _RIGHT}" for tick in y.ticks())
    add(svg, "path", d=grid_lines, stroke=_GRID, class_="grid")
    for tick in y.ticks():
        add(svg, "text", tick_label(tick), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
    rotation = f"translate(14 {(top + bottom) // 2}) rotate(-90)"
    add(svg, "text", y_axis.title, transform=rotation, text_anchor="middle")
    svg.append(legend)
    for each in series:
        _draw(add(svg, "g", fill=each.colour), each, dashes[each.setting], x, y)
    _label_points(svg, points, x, y)
    return svg


def _draw(group: Element, series: Series, dash: str, x: Scale, y: Scale) -> None:
    if series.has_line:
        corners = " ".join(f"{x(point.x):.1f},{y(point.y):.1f}" for point in series.points)
        line = add(group, "polyline", points=corners, fill="none", stroke=series.colour)
        line.attrib |= {"stroke-width": "1.6", "stroke-dasharray": dash or "none"}
    if not series.marker:
        return
    for point in series.points:
        across, up = x(point.x), y(point.y)
        if point.x_range and point.y_range:
            bars = f"M{x(point.x_range[0]):.1f} {up:.1f}H{x(point.x_range[1]):.1f}"
            bars += f"M{across:.1f} {y(point.y_range[0]):.1f}V{y(point.y_range[1]):.1f}"
            add(group, "path", d=bars, stroke=series.colour, opacity="0.45")
        add(add(group, "circle", cx=across, cy=up, r=series.marker), "title", point.tip)


def _label_points(svg: Element, points: Sequence[Point], x: Scale, y: Scale) -> None:
    """Write each point's label above it, unless that would cover an earlier label."""
    taken: list[tuple[float, float]] = []
    for point in points:
        across, up = x(point.x), y(point.y) - 7
        width = _CHAR_WIDTH * (1 + len(point.label))
        if point.label and not any(abs(across - a) < width and abs(up - b) < 11 for a, b in taken):
            taken.append((across, up))
            label = _add_label(svg, point.label, across, up)
            label.attrib |= {"font-size": "10", "text-anchor": "middle"}
