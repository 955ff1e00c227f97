"""The commands that run backends, from `run` to `evaluate`."""

import sys
from contextlib import suppress
from typing import Any

from samegraph.cli.display import shown_progress
from samegraph.config.option_groups import Options
from samegraph.config.options import OutputOptions, StudyOptions
from samegraph.files.streams import STANDARD_OUTPUT
from samegraph.measurements.profile import ProfileOptions
from samegraph.names import printable
from samegraph.reports.text import render
from samegraph.results.records import RunResults
from samegraph.study.planning import planned
from samegraph.study.study import Study
from samegraph.study.study_file import sweeps_of
from samegraph.study.sweep import execute, start_results


def run(command: str, given: dict[str, Any]) -> int:
    """Plan and run the study, and print its results.

    A study is all the cells of one command. It has one sweep, a set of options whose lists are
    combined, or several if `--study` names a file.
    """
    sweeps = sweeps_of(command, given)
    with planned(command, sweeps) as study:
        return _run(study, sweeps[0])


def _run(study: Study, options: Options) -> int:
    if options[StudyOptions].dry_run:
        _list_cells(study, start_results(study, None))
        return 0
    top = options[ProfileOptions].top
    details = options[OutputOptions].details
    # If a results file goes to standard output, keep the tables out of it.
    stdout_is_output = any(path in STANDARD_OUTPUT for path in study.outputs.values())
    stream = sys.stderr if stdout_is_output else sys.stdout
    results = None
    try:
        with shown_progress() as progress:
            results = start_results(study, progress)
            execute(study, results, progress)
    except BaseException:
        # Ctrl-C may have closed the pipe, or SIGHUP the terminal. Keep the original exception.
        with suppress(OSError):
            if results is not None and (results.rows or results.errors):
                print(render(results, top, details), file=stream, flush=True)
        raise
    print(render(results, top, details), file=stream)
    return results.exit_code


def _list_cells(study: Study, results: RunResults) -> None:
    cells = study.cells()
    finished = set(results.finished_cells)
    for number, (key, (config, mode)) in enumerate(cells.items(), start=1):
        backends = ", ".join(backend.label for backend in config.backends_for(mode))
        state = "finished" if key in finished else backends
        print(printable(f"{number:>4}  {config}, {mode}: {state}"))
    print(f"{len(cells) - len(finished)} of {len(cells)} cells to run")
