"""Compares an old model with new ones: their speed, size, memory, outputs and layers."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from samegraph.comparison.cell import ComparisonCell, SessionPair
from samegraph.comparison.inputs import input_mismatch, paired_names, shared_inputs
from samegraph.comparison.layers import compare_layers
from samegraph.comparison.output_store import OutputStore
from samegraph.comparison.outputs import compare_outputs
from samegraph.comparison.planning import blaming, side_of
from samegraph.comparison.speed import speed_change
from samegraph.enums import PHASES, Mode, Precision, Status, Verdict
from samegraph.files.cache import new_log_folder, replacing
from samegraph.graph.model import Arrays
from samegraph.graph.passes.modes import for_mode
from samegraph.models.prepared_model import PreparedModel
from samegraph.progress import Progress
from samegraph.results.comparison import Comparison, SizeChange
from samegraph.results.records import Row, RunResults
from samegraph.run_config import RunConfig
from samegraph.study.run import Run
from samegraph.study.study import Study
from samegraph.study.sweep import start_results
from samegraph.workloads.cells.cell import PreparedRun


def compare_models(
    configs: list[RunConfig],
    comparison: Comparison,
    limit: int,
    int8_path: Path | None,
    scratch: Path,
    progress: Progress,
) -> RunResults:
    """Verify and time the models, and fill in `comparison`. Returns the rows of all.

    The first config is the old model's. Outputs are compared on at most `limit` samples. The model
    of `--precision int8` is saved at `int8_path`, if that is given.
    """
    began = time.monotonic()
    results = start_results(Study(configs[:1]), progress)
    by_side = {side_of(index, len(configs)): config for index, config in enumerate(configs)}
    with ExitStack() as opened:
        runs = _prepare_all(by_side, results, opened, scratch, progress)
        if int8_path:
            _save_int8(runs, int8_path)
        old = runs["old"]
        candidates = dict(zip(list(runs)[1:], comparison.candidates, strict=True))
        mismatches = {side: _feed_same_inputs(old, runs[side]) for side in candidates}
        comparable = {side: runs[side] for side in candidates if not mismatches[side]}
        outputs = OutputStore(old, comparable, limit, scratch / "outputs")
        cell = ComparisonCell(runs, outputs, comparison.threshold, began)
        cell.run()
        results.rows = cell.rows()
        results.finished_cells = list(runs)
        for side, candidate in candidates.items():
            _compare_speed(cell.pairs(side), candidate)
            _compare_sizes(cell.pairs(side), candidate)
            if mismatches[side]:
                candidate.notes.append(
                    f"The inputs differ: {mismatches[side]}. The times are for different inputs,"
                    " and the outputs are not compared."
                )
            elif old.modes == [Mode.TRAIN]:
                candidate.notes.append("Outputs are compared only with --mode infer.")
            else:
                _compare_outputs(cell.pairs(side), outputs, candidate)
                compare_layers(old, runs[side], outputs, side, candidate)
    comparison.failures += results.errors
    return results


def _prepare_all(
    configs: dict[str, RunConfig],
    results: RunResults,
    opened: ExitStack,
    scratch: Path,
    progress: Progress,
) -> dict[str, PreparedRun]:
    """Prepare the models. One whose batch size is free takes that of the others."""
    logs = new_log_folder()

    def prepared(side: str, batch_size: int | None) -> PreparedRun:
        config = replace(configs[side], default_batch_size=batch_size)
        # A new model gets the old one's samples, which are preprocessed as that model expects.
        if side != "old" and config.settings.precision != Precision.INT8:
            config = replace(config, data=None)
        (logs / side).mkdir(exist_ok=True)
        run = Run(config, results, progress, logs / side)
        with blaming(side):
            folder = scratch / f"{side}-reference"
            return opened.enter_context(run.prepared([*config.modes], folder))

    runs = {"old": prepared("old", None)}
    size = _batch_size(runs["old"])
    runs |= {side: prepared(side, size) for side in configs if side != "old"}
    if fixed := next((x for x in map(_batch_size, runs.values()) if x != size), None):
        runs |= {side: prepared(side, fixed) for side in runs if _batch_size(runs[side]) == size}
    return runs


def _save_int8(runs: dict[str, PreparedRun], path: Path) -> None:
    for context in (run.context for run in runs.values()):
        if context.config.settings.precision == Precision.INT8:
            with replacing(path) as draft:
                shutil.copyfile(str(context.prepared.ref.file), draft)


def _batch_size(run: PreparedRun) -> int:
    return run.context.prepared.batch_size


def _feed_same_inputs(old: PreparedRun, new: PreparedRun) -> str | None:
    """Give the new model the old one's inputs. Returns why that is impossible, if it is."""
    mode, seed = old.modes[0], old.context.config.settings.seed
    models = [run.context.prepared.for_mode(mode) for run in (old, new)]
    graphs = [for_mode(model.graph, mode) for model in models]
    if mismatch := input_mismatch(*graphs):
        return mismatch
    batches = [model.ref.batch(graph, seed) for model, graph in zip(models, graphs, strict=True)]
    shared = shared_inputs(batches[0], *graphs)
    for run, model, own, wanted in zip((old, new), models, batches, shared, strict=True):
        if not _has_values(own, wanted):
            model.feed(wanted, run.scratch)
    return None


def _has_values(batch: Arrays, wanted: Arrays) -> bool:
    return all(np.array_equal(batch[name], values) for name, values in wanted.items())


def _compare_speed(pairs: list[SessionPair], comparison: Comparison) -> None:
    """Judge each backend's phases, or record why they cannot be judged."""
    for pair in pairs:
        old, new = pair.old.row, pair.new.row
        for side, row in (("old", old), ("new", new)):
            _report_status(side, row, old, comparison)
        if not pair.is_ok:
            continue
        ratios = pair.ratios()
        for phase, ratio in ratios.items():
            comparison.speed.append(speed_change(old, new, phase, ratio, comparison.threshold))
        if old.data_format != new.data_format:
            comparison.notes.append(
                f"{pair.label} ran the old model in {old.data_format} and the new one in"
                f" {new.data_format}. --data-format sets one layout for both."
            )
        for phase, reason in (old.missing_phases | new.missing_phases).items():
            comparison.notes.append(f"{pair.label} ({phase}) was not timed: {reason}")
    if not comparison.speed and not comparison.failures:
        comparison.failures.append("Nothing could be compared: no backend ran both models.")


def _report_status(side: str, row: Row, old: Row, comparison: Comparison) -> None:
    """Report a row that failed or is unverified. `old` is the old model's row on that backend."""
    subject = f"The {side} model on {row.label}"
    if row.status == Status.OK:
        if row.parity.verdict == Verdict.SKIPPED:
            reason = row.parity.detail or "the parity gate was skipped"
            comparison.notes.append(f"{subject} is UNVERIFIED: {reason}.")
        return
    message = f"{subject}: {row.problem}"
    if row.parity.first_bad_node:
        message += f" (node {row.parity.first_bad_node})"
    # A backend that came from `all` may lack support, unless it has lost it with the new model.
    is_excused = not row.named and row.status == old.status == Status.UNSUPPORTED
    (comparison.notes if is_excused else comparison.failures).append(message)


def _compare_sizes(pairs: list[SessionPair], comparison: Comparison) -> None:
    old, new = pairs[0].old.row, pairs[0].new.row
    step = PHASES[old.mode][-1]
    if step in old.flops and step in new.flops:
        comparison.flops = SizeChange(old=old.flops[step], new=new.flops[step])
        comparison.parameters = SizeChange(old=old.parameters, new=new.parameters)
    else:
        cause = "a model has operators that samegraph does not support"
        comparison.notes.append(f"FLOPs and parameters are not counted: {cause}.")
    before, after = (_stored_bytes(x.context.prepared) for x in (pairs[0].old, pairs[0].new))
    if before and after:
        comparison.file_bytes = SizeChange(old=before, new=after)
    if old.graph == new.graph:
        comparison.notes.append("The two models have the same graph and weights.")
    for pair in pairs:
        before, after = _peak_bytes(pair.old.row), _peak_bytes(pair.new.row)
        if before is not None and after is not None:
            comparison.memory_bytes[pair.label] = SizeChange(old=before, new=after)


def _stored_bytes(model: PreparedModel) -> int | None:
    return model.file_bytes or 4 * model.graph.parameter_count


def _peak_bytes(row: Row) -> int | None:
    """The peak memory on the device that the row ran on."""
    if row.memory is None:
        return None
    if row.device == "cpu":
        return row.memory.host_bytes
    return row.memory.allocator_bytes or row.memory.card_bytes


def _compare_outputs(pairs: list[SessionPair], store: OutputStore, comparison: Comparison) -> None:
    """Compare the outputs on the first backend that ran both models correctly."""
    for pair in pairs:
        if batches := store.paired(pair.old, pair.new):
            comparison.outputs, notes = compare_outputs(batches)
            comparison.notes += notes
            names = paired_names(batches[0].old, batches[0].new)
            comparison.unmatched_outputs = [
                name for name in batches[0].old if names.get(name) not in comparison.outputs
            ]
            comparison.samples = sum(batch.count for batch in batches)
            comparison.sample_source = store.source
            return
