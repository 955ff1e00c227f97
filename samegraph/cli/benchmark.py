"""The `run` and `verify` commands."""

from contextlib import suppress

from samegraph.cli.display import shown_progress
from samegraph.harness.plan import make_plan
from samegraph.harness.run import execute, start_results
from samegraph.options import GateOptions
from samegraph.reports.table import render


def run(options: GateOptions) -> int:
    plan = make_plan(options)
    results = start_results(plan)
    try:
        with shown_progress() as progress:
            execute(plan, results, progress)
    except BaseException:
        # Ctrl-C also ends the reader of a pipe, which must not hide the interruption.
        with suppress(BrokenPipeError):
            if results.rows:
                print(render(results), flush=True)
        raise
    print(render(results))
    return 0 if results.ok else 1
