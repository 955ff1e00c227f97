"""The `compare` command."""

from samegraph.cli.commands import CompareOptions
from samegraph.config.flag_values import given_percent
from samegraph.config.option_groups import Options
from samegraph.files.cache import expanded
from samegraph.names import printable
from samegraph.privacy import without_home
from samegraph.reports.changes import changes_between
from samegraph.reports.text import table_lines, wrapped
from samegraph.results.files import load_results_file
from samegraph.results.records import RunResults


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    options = given[CompareOptions]
    threshold = given_percent("--threshold", options.threshold)
    old, new = (load_results_file(expanded(typed)) for typed in (options.old, options.new))
    changes = changes_between(old, new)
    compared = [change for change in changes.found if change.ratio.interval]
    slower = sum(change.exceeds(threshold) for change in compared)
    if compared:
        outcome = f"{slower} of {len(compared)} times are significantly slower by more than"
        outcome += f" {100 * threshold:g}%."
    elif changes.found:
        outcome = "Nothing could be compared: that takes six rounds or more in both runs."
    else:
        outcome = f"Nothing could be compared: {_why_nothing_is_shared(old, new)}."
    notes = [*changes.notes, *(f"FAILED: {text}" for text in changes.broken), outcome]
    table = [*table_lines(changes.table(threshold)), ""] if changes.found else []
    print("\n".join(map(printable, table + [line for note in notes for line in wrapped(note)])))
    return 1 if slower or changes.broken or not compared else 0


def _why_nothing_is_shared(old: RunResults, new: RunResults) -> str:
    before, after = ({without_home(row.model) for row in run.rows} for run in (old, new))
    if before and after and before.isdisjoint(after):
        return f"the models' names differ ({min(before)} and {min(after)})"
    return "no backend was timed with the same model and settings in both runs"
