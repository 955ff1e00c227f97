"""The `bisect` command."""

import sys

from samegraph.bisection.command import run_bisection
from samegraph.cli.display import shown_progress
from samegraph.config.option_groups import Options
from samegraph.files.streams import STANDARD_OUTPUT
from samegraph.reports.bisection import as_text
from samegraph.results.files import write_json


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    try:
        with shown_progress() as progress:
            results, json = run_bisection(given, progress)
    except KeyboardInterrupt:
        print("Add --resume to go on from the releases that were tried.", file=sys.stderr)
        raise
    try:
        if json:
            write_json(results, json)
    finally:
        print(as_text(results), file=sys.stderr if json in STANDARD_OUTPUT else sys.stdout)
    return results.exit_code
