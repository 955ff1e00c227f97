"""Formats a comparison as text for a terminal, or as Markdown for a pull request."""

import math
from collections.abc import Callable

from samegraph.enums import SpeedVerdict
from samegraph.names import printable
from samegraph.reports import markdown
from samegraph.reports.sections import hardware
from samegraph.reports.text import table_lines, wrapped
from samegraph.results.comparison import Comparison, SizeChange, SpeedChange
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.tables.formatting import figure, flop_count
from samegraph.tables.grouping import describe_settings
from samegraph.tables.table import Line, Table

_MAX_NAMED = 3


def as_text(results: RunResults) -> str:
    """The comparison in `results` as plain text, with the conclusion last."""
    comparison = _comparison_of(results)
    paragraphs = [
        _wrapped(_facts(results)),
        *map(table_lines, _tables(comparison)),
        _wrapped(_notes(results)),
        _wrapped([*comparison.failures, conclusion(comparison)]),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def as_markdown(results: RunResults) -> str:
    """The comparison in `results` as Markdown, with the conclusion first and no private paths."""
    results = shareable(results)
    comparison = _comparison_of(results)
    blocks = ["# samegraph comparison", f"**{markdown.escaped(conclusion(comparison))}**"]
    blocks += [_bullets(comparison.failures + _facts(results))]
    blocks += map(markdown.table, _tables(comparison))
    blocks.append(_bullets(_notes(results)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def conclusion(comparison: Comparison) -> str:
    """The answer in a sentence or two."""
    is_unverified = any("UNVERIFIED" in note for note in comparison.notes)
    caveat = " Not every result is verified: see the notes." if is_unverified else ""
    return _answer(comparison) + caveat


def _answer(comparison: Comparison) -> str:
    limit = f"the {100 * comparison.threshold:g}% threshold"
    if slower := comparison.with_verdict(SpeedVerdict.SLOWER):
        return f"Slower: {_named(slower)}, beyond {limit}."
    if comparison.failures:
        count = len(comparison.failures)
        return f"Failed: {count} {'problem' if count == 1 else 'problems'} other than speed."
    if unresolved := comparison.unresolved:
        advice = "Raise --time-limit or --threshold, or use a quieter machine."
        if comparison.kind == "files":
            advice = "Compare the two models themselves, which times them in the same rounds."
        return f"Undecided: {_named(unresolved)} may or may not be beyond {limit}. {advice}"
    if comparison.with_verdict(SpeedVerdict.UNDECIDED):
        return f"No slowdown found: no estimate is beyond {limit}, though an interval reaches it."
    if faster := comparison.with_verdict(SpeedVerdict.FASTER):
        return f"Faster: {_named(faster)}. Nothing is slower by more than {limit}."
    return f"Within: nothing is slower by more than {limit}."


def _comparison_of(results: RunResults) -> Comparison:
    assert results.comparison is not None
    return results.comparison


def _wrapped(sentences: list[str]) -> list[str]:
    return [line for sentence in sentences for line in wrapped(sentence)]


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {markdown.escaped(item)}" for item in items)


def _percent_change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}".replace("-0.0%", "+0.0%")


def _named(changes: list[SpeedChange]) -> str:
    """Name the changes with their estimates, the largest first."""
    names = []
    for change in sorted(changes, key=lambda x: -abs(math.log(x.ratio)))[:_MAX_NAMED]:
        details = ", ".join(filter(None, (change.settings, _percent_change(change.ratio))))
        names.append(f"{change.backend} {change.phase} ({details})")
    more = f" and {len(changes) - _MAX_NAMED} more" if len(changes) > _MAX_NAMED else ""
    return ", ".join(names) + more


def _facts(results: RunResults) -> list[str]:
    """The lines that say what was compared, and for two models, how."""
    comparison = _comparison_of(results)
    names = {"old": comparison.old, "new": comparison.new}
    if comparison.kind == "files":
        return [f"{side.title()}: {name}" for side, name in names.items()]
    facts = []
    for side, name in names.items():
        revision = next((row.revision for row in results.rows if row.cell == side), None)
        facts.append(f"{side.title()}: {name}{f' (commit {revision[:12]})' if revision else ''}")
    row = results.rows[-1]
    words = [describe_settings(row, ("batch_size", "threads")), row.precision]
    words.append(f"{row.device} ({hardware(results.environment)})")
    phases = [phase for each in results.rows for phase in (each.phases or {}).values()]
    if phases:
        words.append(f"{max(len(phase.samples_ms) for phase in phases)} rounds")
    return [*facts, f"Run with {', '.join(words)}"]


def _notes(results: RunResults) -> list[str]:
    comparison = _comparison_of(results)
    if comparison.kind == "models":
        return comparison.notes + [f"Warning: {warning}" for warning in results.warnings]
    sizes = [x.detectable_slowdown for x in comparison.speed if x.detectable_slowdown is not None]
    notes = list(comparison.notes)
    if sizes:
        ends = (f"{math.ceil(100 * size)}%" for size in (min(sizes), max(sizes)))
        smallest = " to ".join(dict.fromkeys(ends))
        notes.append(f"The smallest slowdown that these runs could have proved is {smallest}.")
    return notes


def _tables(comparison: Comparison) -> list[Table]:
    tables = _speed_table(comparison), _size_table(comparison), _output_table(comparison)
    return [table for table in tables if table.lines]


def _speed_table(comparison: Comparison) -> Table:
    by_heading: dict[str, list[Line]] = {}
    for change in comparison.speed:
        interval = " to ".join(map(_percent_change, change.ratio_ci or ())) or "too few rounds"
        times = figure(change.old_ms), figure(change.new_ms)
        cells = *times, _percent_change(change.ratio), interval, change.verdict
        heading = ", ".join(filter(None, (change.settings, change.phase)))
        by_heading.setdefault(heading, []).append((f"  {change.backend}", *cells))
    lines = [line for heading, own in by_heading.items() for line in (heading, *own)]
    header = ("Time", "Old ms", "New ms", "Change", "95% interval", "Verdict")
    return Table("Time", header, "<>>>><", lines)


def _size_table(comparison: Comparison) -> Table:
    lines: list[Line] = []

    def add(name: str, size: SizeChange | None, formatted: Callable[[int], str]) -> None:
        if size and (size.old or size.new):
            change = _percent_change(size.new / size.old) if size.old else ""
            lines.append((name, formatted(size.old), formatted(size.new), change))

    add("FLOPs per batch", comparison.flops, flop_count)
    add("Parameters", comparison.parameters, "{:,}".format)
    for backend, size in comparison.memory_bytes.items():
        add(f"Peak memory, {backend}", size, lambda count: f"{figure(count, 1e6)} MB")
    return Table("Size", ("Size", "Old", "New", "Change"), "<>>>", lines)


def _output_table(comparison: Comparison) -> Table:
    def shown(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    lines: list[Line] = []
    for name, change in comparison.outputs.items():
        errors = shown(change.cosine, ".6f"), shown(change.relative_error, ".3g")
        lines.append((name, *errors, shown(change.top1_agreement, ".1%"), shown(change.kl, ".3g")))
    header = ("Output", "Cosine", "Relative error", "Top-1 agreement", "KL")
    width = 5 if any(change.kl is not None for change in comparison.outputs.values()) else 3
    return Table("Outputs", header[:width], "<>>>>"[:width], [line[:width] for line in lines])
