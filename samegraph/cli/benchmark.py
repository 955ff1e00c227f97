"""The commands that run backends, from `run` to `evaluate`."""

from contextlib import suppress
from typing import Any

from samegraph.cli.display import shown_progress
from samegraph.harness.plan import Study
from samegraph.harness.planning import planned
from samegraph.harness.sweep import execute, start_results
from samegraph.names import printable
from samegraph.options import GateOptions, ProfileOptions
from samegraph.reports.text import render
from samegraph.results import Results
from samegraph.study_file import sweeps_of


def run(kind: type[GateOptions], given: dict[str, Any]) -> int:
    sweeps = sweeps_of(kind, given)
    with planned(sweeps) as study:
        return _run(study, sweeps[0])


def _run(study: Study, options: GateOptions) -> int:
    results, top = start_results(study), getattr(options, "top", ProfileOptions.top)
    if options.dry_run:
        _list_cells(study, results)
        return 0
    try:
        with shown_progress() as progress:
            execute(study, results, progress)
    except BaseException:
        # Ctrl-C also ends the reader of a pipe, which must not hide the interruption.
        with suppress(BrokenPipeError):
            if results.rows or results.errors:
                print(render(results, top), flush=True)
        raise
    print(render(results, top))
    return 0 if results.ok else 1


def _list_cells(study: Study, results: Results) -> None:
    cells, finished = study.cells(), set(results.finished_cells)
    for number, (key, (plan, mode)) in enumerate(cells.items(), start=1):
        backends = ", ".join(choice.label for choice in plan.choices_for(mode))
        print(
            printable(f"{number:>4}  {plan}, {mode}: {'finished' if key in finished else backends}")
        )
    print(f"{len(cells) - len(finished)} of {len(cells)} cells to run")
