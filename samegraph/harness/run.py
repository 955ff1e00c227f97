"""Carries out a plan, and keeps whatever is finished however the run ends."""

from contextlib import closing
from pathlib import Path

from samegraph.cache import new_log_folder, scratch_folder
from samegraph.graph.store import graph_digest, load_graph
from samegraph.harness.cell import Cell
from samegraph.harness.contender import Setting
from samegraph.harness.model_files import ModelFiles, reference_batch_size
from samegraph.harness.plan import Plan
from samegraph.harness.spares import Spares
from samegraph.progress import Progress
from samegraph.reports.files import write_csv, write_json
from samegraph.reports.machine import describe_machine
from samegraph.results import Results
from samegraph.workers.interpreters import Launcher


def start_results(plan: Plan) -> Results:
    return Results(environment=describe_machine(plan.device, plan.target.threads))


def execute(plan: Plan, results: Results, progress: Progress) -> None:
    """Fill `results` in place, so that the caller still has them after an exception."""
    launcher = Launcher(
        plan.pythons, plan.may_install, plan.target.threads, new_log_folder(), progress
    )
    files = ModelFiles(plan.model, plan.target, launcher, progress)
    with scratch_folder() as scratch, closing(Spares()) as spares:

        def evidence(mode: str) -> Path:
            if not (scratch / mode).exists():
                files.evidence(plan.batch_size, plan.modes[plan.modes.index(mode) :], scratch)
                files.release_worker()
            return scratch / mode

        try:
            graph = files.graph(plan.batch_size)
            if plan.gate == "afresh":
                evidence(plan.modes[0])
            files.release_worker()
            identity = graph, graph_digest(graph), load_graph(graph).parameter_count
            setting = Setting(plan, *identity, evidence, launcher, spares, progress, results)
            if plan.gate != "off" and reference_batch_size(plan.batch_size) == 1 < plan.batch_size:
                setting.warn(
                    f"A batch of {plan.batch_size} is verified on copies of one sample, which"
                    " cannot show samples being mixed up. An even batch size can."
                )
            for mode in plan.modes:
                _run_cell(Cell(setting, mode), plan, results)
        finally:
            files.release_worker()


def _run_cell(cell: Cell, plan: Plan, results: Results) -> None:
    is_whole = False
    try:
        cell.run()
        is_whole = True
    except KeyboardInterrupt:
        results.interrupted = True
        raise
    finally:
        results.rows += cell.rows()
        # An earlier run's file is worth more than that of one that stopped before any result.
        if is_whole or any(row.phases or row.parity.verdict != "skipped" for row in results.rows):
            if plan.json:
                write_json(results, plan.json)
            if plan.csv:
                write_csv(results, plan.csv)
