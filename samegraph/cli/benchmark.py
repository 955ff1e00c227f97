"""The commands that run backends, from `run` to `evaluate`."""

import sys
from contextlib import suppress
from typing import Any

from samegraph.cli.display import shown_progress
from samegraph.config.options import GateOptions, ProfileOptions
from samegraph.config.run_config import Study
from samegraph.files.streams import STANDARD_OUTPUT
from samegraph.names import printable
from samegraph.reports.text import render
from samegraph.results.records import Results
from samegraph.study.cell_identity import cells_of
from samegraph.study.planning import planned
from samegraph.study.study_file import sweeps_of
from samegraph.study.sweep import execute, start_results


def run(kind: type[GateOptions], given: dict[str, Any]) -> int:
    sweeps = sweeps_of(kind, given)
    with planned(sweeps) as study:
        return _run(study, sweeps[0])


def _run(study: Study, options: GateOptions) -> int:
    if options.dry_run:
        _list_cells(study, start_results(study, None))
        return 0
    top = getattr(options, "top", ProfileOptions.top)
    is_taken = any(path in STANDARD_OUTPUT for path in study.outputs.values())
    stream, results = sys.stderr if is_taken else sys.stdout, None
    try:
        with shown_progress() as progress:
            results = start_results(study, progress)
            execute(study, results, progress)
    except BaseException:
        # Ctrl-C also ends the reader of a pipe, and SIGHUP the terminal. Neither may hide it.
        with suppress(OSError):
            if results is not None and (results.rows or results.errors):
                print(render(results, top), file=stream, flush=True)
        raise
    print(render(results, top), file=stream)
    return 0 if results.ok else 1


def _list_cells(study: Study, results: Results) -> None:
    cells, finished = cells_of(study), set(results.finished_cells)
    for number, (key, (config, mode)) in enumerate(cells.items(), start=1):
        backends = ", ".join(backend.label for backend in config.backends_for(mode))
        print(
            printable(
                f"{number:>4}  {config}, {mode}: {'finished' if key in finished else backends}"
            )
        )
    print(f"{len(cells) - len(finished)} of {len(cells)} cells to run")
