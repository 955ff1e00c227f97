"""The tables of a comparison. A *candidate* is the comparison of one new model with the old."""

import math
from collections.abc import Callable
from dataclasses import replace

from samegraph.results.comparison import Comparison, OutputChange, SizeChange
from samegraph.tables.formatting import figure, flop_count, ratio_figure
from samegraph.tables.table import Line, Table

FIGURE_NAMES = {
    "cosine": "cosine",
    "relative_error": "relative error",
    "top1_agreement": "top-1 agreement",
    "kl": "KL divergence",
}
"""The fields of `OutputChange` in words."""
_SHOWN_LAYERS = 5
_SUMMARY = "Size is relative to the old file. Error is the relative error of the worst output."
_LAYERS = (
    "Each error is relative to the old layer's output on the same inputs. The SQNR is the"
    " signal-to-quantisation-noise ratio: lower is worse. Cumulative includes the earlier layers."
)


def candidate_names(comparison: Comparison) -> list[str]:
    """Short names for the new models: their files' if those differ, or else New 1, New 2."""
    names = [candidate.new.rpartition("/")[2] for candidate in comparison.candidates]
    if len(set(names)) == len(names) and all(names):
        return names
    return [f"New {number}" for number in range(1, len(names) + 1)]


def percent_change(ratio: float) -> str:
    """A ratio as a signed percentage."""
    return f"{ratio - 1:+.1%}".replace("-0.0%", "+0.0%")


def worst_output(candidate: Comparison) -> OutputChange | None:
    """The output with the largest relative error, if any was compared."""
    known = [x for x in candidate.outputs.values() if x.relative_error is not None]
    return max(known, key=lambda change: change.relative_error or 0, default=None)


def tables(comparison: Comparison) -> list[Table]:
    """The tables that have any lines. With several new models, each has its own part in each."""
    names = candidate_names(comparison)
    found = []
    for make in (_speed_table, _size_table, _output_table, _layer_table):
        own = [make(candidate) for candidate in comparison.candidates]
        lines = own[0].lines
        if len(own) > 1:
            lines = [x for name, each in zip(names, own, strict=True) for x in _under(name, each)]
        found.append(replace(own[0], lines=lines))
    if len(names) > 1 or comparison.worst_layers:
        found.insert(0, _summary_table(comparison))
    return [table for table in found if table.lines]


def _under(name: str, table: Table) -> list[Line]:
    """A candidate's lines, with its name in their headings."""
    if table.lines and not isinstance(table.lines[0], str):
        return [name, *((f"  {line[0]}", *line[1:]) for line in table.lines)]
    return [f"{name}, {line}" if isinstance(line, str) else line for line in table.lines]


def _summary_table(comparison: Comparison) -> Table:
    lines: list[Line] = []
    for name, candidate in zip(candidate_names(comparison), comparison.candidates, strict=True):
        size, worst = candidate.file_bytes, worst_output(candidate)
        cost = [
            f"{size.new / size.old:.0%}" if size else "",
            _formatted("relative_error", worst.relative_error) if worst else "",
        ]
        for change in candidate.speed:
            ends = (ratio_figure(1 / end) for end in reversed(change.ratio_ci or ()))
            speed_up = f"{ratio_figure(1 / change.ratio)}x", " to ".join(ends)
            backend = f"{change.backend} {change.phase}".removesuffix(" inference")
            lines.append((name, backend, *speed_up, *cost))
    header = ("Summary", "Backend", "Speed-up", "95% interval", "Size", "Error")
    return Table("Summary", header, "<<>>>>", lines, _SUMMARY, ("Error",))


def _speed_table(comparison: Comparison) -> Table:
    by_heading: dict[str, list[Line]] = {}
    for change in comparison.speed:
        interval = " to ".join(map(percent_change, change.ratio_ci or ())) or "too few rounds"
        times = figure(change.old_ms), figure(change.new_ms)
        cells = *times, percent_change(change.ratio), interval, change.verdict
        heading = ", ".join(filter(None, (change.settings, change.phase)))
        by_heading.setdefault(heading, []).append((f"  {change.backend}", *cells))
    lines = [line for heading, own in by_heading.items() for line in (heading, *own)]
    header = ("Time", "Old ms", "New ms", "Change", "95% interval", "Verdict")
    return Table("Time", header, "<>>>><", lines)


def _size_table(comparison: Comparison) -> Table:
    lines: list[Line] = []

    def add(name: str, size: SizeChange | None, formatted: Callable[[int], str]) -> None:
        if size and (size.old or size.new):
            change = percent_change(size.new / size.old) if size.old else ""
            lines.append((name, formatted(size.old), formatted(size.new), change))

    def megabytes(count: int) -> str:
        return f"{figure(count, 1e6)} MB"

    add("FLOPs per batch", comparison.flops, flop_count)
    add("Parameters", comparison.parameters, "{:,}".format)
    add("On disk", comparison.file_bytes, megabytes)
    for backend, size in comparison.memory_bytes.items():
        add(f"Peak memory, {backend}", size, megabytes)
    return Table("Size", ("Size", "Old", "New", "Change"), "<>>>", lines)


def _formatted(name: str, value: float | None) -> str:
    """One of `FIGURE_NAMES`. A cosine keeps two digits of its distance from 1."""
    if value is None:
        return ""
    if name == "cosine":
        digits = 1 - math.floor(math.log10(1 - value)) if value < 1 else 6
        return f"{value:.{min(max(digits, 4), 9)}f}"
    return format(value, ".1%" if name == "top1_agreement" else ".3g")


def _output_table(comparison: Comparison) -> Table:
    verdicts = {(check.output, check.figure): check.verdict for check in comparison.budget}
    lines: list[Line] = []
    for output, change in comparison.outputs.items():
        lines.append(output)
        for name, words in FIGURE_NAMES.items():
            if (value := getattr(change, name)) is not None:
                interval = " to ".join(_formatted(name, x) for x in change.intervals.get(name, ()))
                verdict = verdicts.get((output, name), "")
                lines.append((f"  {words}", _formatted(name, value), interval, verdict))
    header = ("Output", "Value", "95% interval", "Budget" if comparison.budget else "")
    return Table("Outputs", header, "<>><", lines)


def _layer_table(comparison: Comparison) -> Table:
    lines: list[Line] = []
    for layer in comparison.worst_layers[:_SHOWN_LAYERS]:
        total = "" if layer.cumulative_sqnr_db is None else f"{layer.cumulative_sqnr_db:.1f}"
        lines.append((layer.node, f"{layer.error:.3g}", f"{layer.sqnr_db:.1f}", total))
    header = ("Worst layers", "Added error", "SQNR, dB", "Cumulative")
    return Table("Worst layers", header, "<>>>", lines, _LAYERS, ("Cumulative", "SQNR, dB"))
