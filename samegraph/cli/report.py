"""The `report` command."""

from functools import partial
from pathlib import Path

from samegraph.cli.commands import ReportOptions
from samegraph.config.option_groups import Options
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.streams import is_stream
from samegraph.files.writing import write_each
from samegraph.names import printable
from samegraph.reports import bisection
from samegraph.reports.comparison import as_text
from samegraph.reports.markdown import write_markdown
from samegraph.reports.merging import SEPARATE_PARTS_NOTE, merged, part_title
from samegraph.reports.page import picture, write_page, write_picture
from samegraph.reports.spreadsheet import write_csv
from samegraph.reports.text import render
from samegraph.results.files import load_results_file
from samegraph.study.output_paths import output_paths

_WRITERS = {"svg": write_picture, "html": write_page, "markdown": write_markdown, "csv": write_csv}


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    options = given[ReportOptions]
    files = list(dict.fromkeys(expanded(typed).resolve() for typed in options.files))
    outputs = output_paths({name: getattr(options, name) for name in _WRITERS}, files)
    runs = [results for results in map(load_results_file, files) if results.rows]
    if not runs:
        raise UsageError("the files hold no results")

    def write(name: str, path: Path) -> None:
        _WRITERS[name](runs, path)
        # Stay silent if any output is a stream, such as /dev/stdout, so as not to corrupt it.
        if not any(map(is_stream, outputs.values())):
            print(printable(f"Wrote {path}"))

    if "svg" in outputs:
        picture(runs)  # raises if there is nothing to plot, so call it before writing any file
    write_each(partial(write, name, path) for name, path in outputs.items())
    if not outputs:
        parts = merged(runs)
        blocks = [
            f"== {printable(part_title(part))} ==\n\n{render(part, details=options.details)}"
            for part in parts
        ]
        if len(parts) > 1:
            blocks.insert(0, SEPARATE_PARTS_NOTE)
        blocks += [as_text(run) for run in runs if run.comparison]
        blocks += [bisection.as_text(run) for run in runs if run.bisect]
        print("\n\n".join(blocks))
    return 0
