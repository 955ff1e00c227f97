"""Results as plain text that fits 80 columns, and reads the same in a pipe."""

import math
import textwrap
from collections.abc import Sequence

from samegraph.names import printable
from samegraph.results import Parity, Phase, Results, Row

WIDTH = 80
_PHASES = ("inference", "forward", "backward", "iteration")
_TIMES_HEADER = (
    "",
    "Backend",
    "Version",
    "Parity",
    "ms",
    "",
    "Ratio",
    "",
    "Samples/s",
    "Batches/s",
)
_VERDICTS = {"pass": "pass", "fail": "FAIL", "inconclusive": "unsure", "skipped": "none"}

Line = str | Sequence[str]


def render(results: Results) -> str:
    if not results.rows:
        return "Nothing was finished."
    is_timed = any(row.phases is not None for row in results.rows)
    sections = [
        _title(results),
        _times(results.rows) if is_timed else _verdicts(results.rows),
        *_problems(results.rows),
        _notes(results),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def columns(lines: Sequence[Line], alignments: str) -> list[str]:
    """Align the lines that are cells, `<` or `>` each; a string is a heading and stays as it is."""
    cells = [line for line in lines if not isinstance(line, str)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    return [
        line
        if isinstance(line, str)
        else gap.join(map("{:{}{}}".format, line, alignments, widths)).rstrip()
        for line in lines
    ]


def wrapped(text: str, indent: str = "  ", width: int = WIDTH) -> list[str]:
    # Paths and node names stay whole, so that they can be copied.
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _title(results: Results) -> list[str]:
    row, gpu = results.rows[-1], results.environment["gpu"]
    hardware = gpu["name"] if gpu else results.environment["cpu"]
    settings = [f"batch {row.batch_size}", row.precision]
    if row.optimizer:
        settings.append(f"optimiser {row.optimizer}")
    if row.weight_decay:
        settings.append(f"weight decay {row.weight_decay:g}")
    shapes = ", ".join(
        f"{name} {'x'.join(map(str, x)) or 'scalar'}" for name, x in row.shapes.items()
    )
    size = f"{row.parameters:,} parameters, " if row.parameters else ""
    return [
        *wrapped(f"{row.model}: {size}{', '.join(settings)}"),
        *wrapped(f"inputs: {shapes}" if shapes else ""),
        *wrapped(f"loss: {row.loss}" if shapes and row.loss else ""),
        *wrapped(f"{row.device} ({hardware}), threads {row.threads}, graph {row.graph[:19]}"),
    ]


def _times(rows: list[Row]) -> list[str]:
    lines: list[Line] = []
    for is_ranked in (True, False):
        for name in _PHASES:
            timed = [
                (row, row.phases[name])
                for row in rows
                if row.phases and name in row.phases and (row.status == "ok") == is_ranked
            ]
            if is_ranked:
                timed.sort(key=lambda pair: (pair[1].rank, pair[1].median_ms))
            if timed:
                lines.append(name if is_ranked else f"{name}, NOT RANKED: parity did not pass")
                lines += [_time_cells(row, phase) for row, phase in timed]
    return columns([_TIMES_HEADER, *lines], "><<<><><>>") if lines else []


def _time_cells(row: Row, phase: Phase) -> list[str]:
    is_baseline = row.label == phase.baseline
    return [
        f"{phase.rank or '':>2}{'=' if phase.tied else ' '}",
        row.label,
        _short(row.version),
        _VERDICTS[row.parity.verdict],
        _figure(phase.median_ms),
        _reach(phase.median_ms, phase.ci_ms),
        "" if phase.ratio is None else f"{phase.ratio:.2f}",
        "" if phase.ratio is None or is_baseline else _reach(phase.ratio, phase.ratio_ci),
        _figure(phase.samples_per_second),
        _figure(1000 / phase.median_ms),
    ]


def _short(version: str | None) -> str:
    return (version or "").partition("+")[0]


def _figure(number: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{number:,.{max(0, 2 - math.floor(math.log10(number)))}f}"


def _reach(value: float, interval: list[float] | None) -> str:
    """The interval's longer side, rounded up, so that the table never claims more than is known."""
    if interval is None:
        return ""
    return f"±{math.ceil(100 * max(value - interval[0], interval[1] - value) / value)}%"


def _verdicts(rows: list[Row]) -> list[str]:
    lines: list[Line] = [("Backend", "Version", "Mode", "Parity", "Nodes", "Whole program")]
    for row in rows:
        margins = [row.parity.margins.get(part) for part in ("nodes", "program")]
        is_told = row.parity.verdict != "skipped" or row.status == "ok"
        verdict = row.parity.verdict if is_told else row.status
        errors = [f"{m['error']:.1e} < {m['allowed']:.1e}" if m else "" for m in margins]
        lines.append((row.label, _short(row.version), row.mode, verdict, *errors))
    legend = ["", "Each pair is the error nearest to its bound, and that bound."]
    return columns(lines, "<<<<<<") + legend * any(row.parity.margins for row in rows)


def _problems(rows: list[Row]) -> list[list[str]]:
    """A paragraph for each, with the rows that have it in common."""
    sharing: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for row in rows:
        problem = row.problem or (row.parity.detail and f"unverified: {row.parity.detail}")
        if problem:
            where = sharing.setdefault((problem, *_bad_node(row.parity)), {})
            where.setdefault(row.label, []).append(row.mode)
        for phase, reason in row.missing_phases.items():
            sharing.setdefault((f"not timed: {reason}",), {})[row.label] = [phase]
    paragraphs = []
    for (problem, *details), where in sharing.items():
        who = ", ".join(f"{label} ({', '.join(modes)})" for label, modes in where.items())
        paragraphs.append([*wrapped(f"{who} {problem}"), *details])
    return paragraphs


def _bad_node(parity: Parity) -> list[str]:
    if (node := parity.node) is None:
        return []
    attributes = ", ".join(f"{k}={x.replace(' ', '')}" for k, x in node["attributes"].items())
    facts = [
        ("node", parity.first_bad_node),
        ("operator", f"{node['op']} {attributes}"),
        *(("input", f"{name}: {dtype} {shape}") for name, dtype, shape in node["inputs"]),
        *(("output", f"{name}: {dtype} {shape}") for name, dtype, shape in node["outputs"]),
        ("reproducer", parity.reproducer),
    ]
    return [
        f"  {'' if index else label:<12}{line}"
        for label, fact in facts
        for index, line in enumerate(wrapped(fact or "", "", WIDTH - 14))
    ]


def _notes(results: Results) -> list[str]:
    timed = [row for row in results.rows if row.phases]
    notes = []
    if timed:
        phases = [phase for row in timed for phase in (row.phases or {}).values()]
        rounds = sorted({len(phase.samples_ms) for phase in phases})
        baselines = dict.fromkeys(phase.baseline for phase in phases if phase.baseline)
        counts = " or ".join(map(str, rounds))
        notes.append(f"Medians of {counts} rounds; ± spans the 95% interval; = marks a tie.")
        if baselines:
            notes.append(f"Ratio is time over that of {' or '.join(baselines)}: lower is faster.")
    if any(row.parity.verdict == "skipped" for row in timed):
        notes.append("UNVERIFIED: the parity gate was skipped.")
    notes += [f"Warning: {warning}" for warning in results.warnings]
    if results.interrupted:
        notes.append("Interrupted: this is what had been finished.")
    return [line for note in notes for line in wrapped(note)]
