"""The `compare` command."""

import re

from samegraph.cache import expanded
from samegraph.errors import UsageError
from samegraph.names import printable
from samegraph.options import CompareOptions
from samegraph.reports.changes import changes_between
from samegraph.reports.files import load_results
from samegraph.reports.text import table_lines, wrapped


def run(options: CompareOptions) -> int:
    threshold = _share(options.threshold)
    changes = changes_between(*(load_results(expanded(x)) for x in (options.old, options.new)))
    judged = [change for change in changes.found if change.ratio.interval]
    past = sum(change.is_past(threshold) for change in judged)
    outcome = (
        f"{past} of {len(judged)} times are surely slower by more than {100 * threshold:g}%."
        if judged
        else "Nothing could be compared: that takes a cell with six rounds or more in both runs."
    )
    notes = [*changes.notes, *(f"FAILED: {text}" for text in changes.broken), outcome]
    table = [*table_lines(changes.table(threshold)), ""] if changes.found else []
    print("\n".join(map(printable, table + [line for note in notes for line in wrapped(note)])))
    return 1 if past or changes.broken or not judged else 0


def _share(typed: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d*)?|\.\d+) *(%?)", typed.strip(), re.A)
    if not found:
        raise UsageError(f"--threshold takes a percentage such as 10%, not {typed!r}")
    if 0 < (number := float(found[1])) < 1 and not found[2]:
        raise UsageError(f"--threshold {typed} is unclear: write {100 * number:g}% or {number:g}%")
    return number / 100
