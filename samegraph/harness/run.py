"""Carries out a plan, and keeps whatever is finished however the run ends."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from samegraph.cache import new_log_folder, scratch_folder
from samegraph.errors import UsageError
from samegraph.graph.model import Graph
from samegraph.harness.cell import Cell
from samegraph.harness.contender import Setting, start_backend
from samegraph.harness.plan import Plan
from samegraph.harness.reference import ReferenceWorker
from samegraph.harness.spares import Spares
from samegraph.harness.subject import Subject, prepare
from samegraph.progress import Progress
from samegraph.reports.files import write_csv, write_json
from samegraph.reports.machine import describe_machine
from samegraph.results import Results
from samegraph.workers.interpreters import Launcher

_ONE_SAMPLE = (
    "A batch of {} is verified on copies of one sample, which cannot show samples being mixed up."
    " An even batch size can."
)


def start_results(plan: Plan) -> Results:
    return Results(environment=describe_machine(plan.device, plan.target.threads))


def execute(plan: Plan, results: Results, progress: Progress) -> None:
    """Fill `results` in place, so that the caller still has them after an exception."""
    logs, packages = new_log_folder(), plan.origin.packages()
    if plan.against:
        packages["reference"] += ("onnxruntime",)
    new_launcher = partial(
        Launcher,
        plan.pythons,
        threads=plan.target.threads,
        logs=logs,
        packages=packages,
        is_timed=plan.timing is not None,
    )
    launcher = new_launcher(may_install=plan.may_install, progress=progress)
    reference = ReferenceWorker(plan.target, launcher, progress)
    with scratch_folder() as scratch, closing(reference), closing(Spares()) as spares:
        if plan.against:
            from samegraph.harness.comparison import compare  # slow to import

            results.rows.append(compare(plan, plan.against, reference, scratch))
            _save(plan, results)
            return
        if plan.timing is None and plan.device.kind == "cpu":  # else an import's time is reported
            quiet = new_launcher(may_install=False, progress=Progress())
            settings = plan.modes[0], plan.device, plan.target, plan.timeout
            starts = {c.label: partial(start_backend, quiet, c, *settings) for c in plan.choices}
            reference.meanwhile = partial(spares.start_ahead, starts)
        subject = prepare(plan, reference, scratch)
        results.warnings += subject.warnings
        modes = _possible_modes(plan, subject, results)
        plan = replace(plan, modes=modes, reproducers=plan.reproducers or logs)

        def evidence(mode: str) -> Path:
            if not (scratch / mode).exists():
                checked = subject.gather_evidence(reference, modes[modes.index(mode) :], scratch)
                reference.close()
                if _has_one_sample(checked) and not _has_one_sample(subject.graph):
                    setting.warn(_ONE_SAMPLE.format(subject.batch_size))
            return scratch / mode

        setting = Setting(plan, subject, evidence, launcher, spares, progress, results)
        if plan.gate == "afresh":
            evidence(modes[0])
        reference.close()
        for mode in modes:
            _run_cell(Cell(setting, mode), plan, results)


def _has_one_sample(graph: Graph) -> bool:
    return all(graph.types[name].shape[:1] == (1,) for name in graph.model_inputs)


def _possible_modes(plan: Plan, subject: Subject, results: Results) -> tuple[str, ...]:
    graph = subject.graph
    if "train" not in plan.modes:
        return plan.modes
    if graph.opaque:
        obstacle = "it has no canonical graph"
    elif not graph.training:
        obstacle = "none of its outputs has a gradient"
    elif not graph.parameters and (plan.timing or plan.origin.is_module):
        obstacle = "it has no weights to train"
    else:
        results.warnings += subject.training_warnings
        return plan.modes
    if plan.modes == ("train",):
        raise UsageError(f"{plan.origin.name} cannot be trained: {graph.opaque or obstacle}")
    results.warnings.append(f"Training is left out: {obstacle}.")
    return ("infer",)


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
            _save(plan, results)


def _save(plan: Plan, results: Results) -> None:
    if plan.json:
        write_json(results, plan.json)
    if plan.csv:
        write_csv(results, plan.csv)
