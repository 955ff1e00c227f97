"""Merges result files into one report. Backends are never ranked across cells."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samegraph.config.identity import machine_differences
from samegraph.reports.sections import hardware
from samegraph.results.records import RunResults
from samegraph.tables.grouping import settings
from samegraph.tables.table import Table

SEPARATE_PARTS_NOTE = "Each part below was measured separately. Nothing is ranked across parts."


def merged(runs: Sequence[RunResults]) -> list[RunResults]:
    """Merge the runs into as few parts as possible. A part is shown in a report as one run.

    Two runs are merged if their machines and software match, and they have no cell in common.
    """
    parts: list[tuple[RunResults, set[tuple[str, ...]]]] = []
    for run in runs:
        cells = {(row.model, row.mode, *settings(row).values()) for row in run.rows}
        for index, (part, taken) in enumerate(parts):
            if taken.isdisjoint(cells) and _are_alike(part.environment, run.environment):
                parts[index] = _joined(part, run), taken | cells
                break
        else:
            parts.append((run, cells))
    return [part for part, _ in parts]


def _are_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    ours, theirs = (each.get("frameworks", {}) for each in (first, second))
    return (
        all(first.get(key) == second.get(key) for key in ("os", "samegraph", "commit"))
        and all(ours[x].get("version") == theirs[x].get("version") for x in ours if x in theirs)
        and not machine_differences(first, second)
    )


def _joined(first: RunResults, second: RunResults) -> RunResults:
    ours, theirs = first.environment, second.environment
    frameworks = theirs.get("frameworks", {}) | ours.get("frameworks", {})
    dates = f"{ours.get('date')}, {theirs.get('date')}"
    return replace(
        first,
        environment=ours | {"frameworks": frameworks, "date": dates},
        rows=first.rows + second.rows,
        warnings=list(dict.fromkeys(first.warnings + second.warnings)),
        errors=first.errors + second.errors,
        interrupted=first.interrupted or second.interrupted,
        is_sweep=first.is_sweep or second.is_sweep,
    )


def part_title(results: RunResults) -> str:
    """The heading of one part of a report: its hardware and date."""
    environment = results.environment
    cores = environment.get("cores", {}).get("usable")
    size = f", {cores} cores" if cores and not environment.get("gpu") else ""
    # A merged part lists several dates. The first 25 characters are the first of them.
    return f"{hardware(environment)}{size}, {str(environment.get('date', 'undated'))[:25]}"


def environment_table(environment: dict[str, Any]) -> Table:
    """The machine and software as a table. Interpreter paths are private, and so left out."""
    plain = {key: value for key, value in environment.items() if key != "frameworks"}
    for name, details in environment.get("frameworks", {}).items():
        plain[name] = {k: x for k, x in details.items() if k not in ("interpreter", "origin")}
    lines = [(key, text) for key, value in plain.items() if (text := _formatted(value))]
    return Table("Environment", ("Environment", ""), "<<", [*lines])


def _formatted(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {text}" for key, x in value.items() if (text := _formatted(x)))
    if value is None:
        return ""
    return f"{value:,}" if type(value) is int and value > 1e6 else str(value)
