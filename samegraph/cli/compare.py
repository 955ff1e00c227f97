"""The `compare` command."""

import sys

from samegraph.cli.display import shown_progress
from samegraph.comparison.command import run_comparison, write_outputs
from samegraph.config.option_groups import Options
from samegraph.files.streams import STANDARD_OUTPUT
from samegraph.reports.comparison import as_text


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    with shown_progress() as progress:
        results, paths = run_comparison(given, progress)
    # If a file goes to standard output, keep the tables out of it.
    stdout_is_output = any(path in STANDARD_OUTPUT for path in paths.values())
    try:
        write_outputs(results, paths)
    finally:
        print(as_text(results), file=sys.stderr if stdout_is_output else sys.stdout)
    return results.exit_code
