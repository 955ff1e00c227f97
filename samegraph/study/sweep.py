"""Runs a study, which is all the cells of one command, and saves the results after each cell.

Finished cells are kept even if the command fails or is interrupted.
"""

import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

from samegraph.config.identity import Identity
from samegraph.config.settings import Target
from samegraph.enums import Mode, Precision, Verdict
from samegraph.errors import ModelFailure, UsageError, WriteFailure
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.files.streams import is_stream
from samegraph.files.writing import write_each
from samegraph.progress import Progress
from samegraph.reports.appending import append_lines
from samegraph.reports.spreadsheet import csv_lines, write_csv
from samegraph.reports.trace import write_trace
from samegraph.results.files import write_json
from samegraph.results.records import Row, RunResults
from samegraph.run_config import RunConfig
from samegraph.study.cluster.scheduler import ClusterScheduler
from samegraph.study.resume import has_failed_install, resume
from samegraph.study.run import Run
from samegraph.study.study import Study, cell_identity
from samegraph.system.machine import describe_machine
from samegraph.workloads.registry import WORKLOADS


def start_results(study: Study, progress: Progress | None) -> RunResults:
    """Create the results: empty, or under `--resume` with the earlier run's finished cells.

    Without `progress`, no model is loaded to see whether it has changed.
    """
    first = study.configs[0]
    if study.cluster:
        # Describe a node of the cluster, since the cells do not run on this machine.
        environment = deepcopy(study.cluster.resources.descriptions[first.device])
        environment["threads"] = first.target.threads
    else:
        environment = describe_machine(first.device, first.target.threads)
    environment["tf32"] = any(config.target.precision == Precision.TF32 for config in study.configs)
    results = RunResults(environment=environment, is_sweep=len(study.configs) > 1)
    results.warnings += study.warnings
    path = study.outputs.get("json")
    if study.resume and path and path.exists() and path.stat().st_size:
        resume(study, results, progress)
    return results


def execute(study: Study, results: RunResults, progress: Progress) -> None:
    """Run the cells, filling `results` in place so that the caller has them after an exception.

    If a model fails, a sweep goes on to the other models, and raises the error at the end.
    """
    sweep = _Sweep(study, results, progress)
    try:
        sweep.run()
    except BaseException as error:
        is_partial = sweep.has_cells_left and bool(results.rows)
        results.interrupted = is_partial or isinstance(error, KeyboardInterrupt)
        raise
    finally:
        sweep.save(is_last=True)


def _share_matmul_rate(rows: list[Row], target: Target) -> None:
    """Give all rows with these threads and precision the best FLOP/s seen, as their common peak."""
    alike = [x for x in rows if x.threads == target.threads and x.precision == target.precision]
    best = max((row.matmul_flops_per_second or 0 for row in alike), default=0)
    for row in alike:
        row.matmul_flops_per_second = best or None


class _Sweep:
    """Runs the unfinished cells, here or on a cluster, and saves the results after each."""

    def __init__(self, study: Study, results: RunResults, progress: Progress) -> None:
        self._study, self._results, self._progress = study, results, progress
        self._cells = study.cells()
        self._began = time.monotonic()
        # Hash the files before any cell runs, since one may be replaced during the sweep.
        stored = self._cells.items() if "json" in study.outputs else ()
        self._identities = {key: cell_identity(*cell) for key, cell in stored}
        self._errors_before = 0
        """The number of errors in the results when the current cell began."""
        self._unappended: list[Row] = []
        """The rows that have yet to be appended to `--csv-file`."""
        self._done_before = self._done = len(results.finished_cells)
        """Counts of cells: those kept by `--resume`, and all that have finished or failed."""
        self._failures: list[Exception] = []
        self._left: dict[int, tuple[RunConfig, dict[Mode, str]]] = {}
        """By each config's `id`: the keys of its unfinished cells, by mode."""
        finished = set(results.finished_cells)
        for key, (config, mode) in self._cells.items():
            if key not in finished:
                self._left.setdefault(id(config), (config, {}))[1][mode] = key

    @property
    def has_cells_left(self) -> bool:
        return self._done < len(self._cells)

    def run(self) -> None:
        jobs = [(config, list(keys)) for config, keys in self._left.values()]
        if not self._study.cluster:
            self._run_here(jobs)
        elif jobs:
            cluster, results = self._study.cluster, self._results
            ClusterScheduler(cluster, results, self._progress, self._receive, self._fail).run(jobs)
        if failures := self._failures:
            kind = UsageError if any(isinstance(x, UsageError) for x in failures) else ModelFailure
            raise kind(f"{len(failures)} of the sweep's {len(jobs)} runs failed: {failures[0]}")

    def _run_here(self, jobs: list[tuple[RunConfig, list[Mode]]]) -> None:
        logs = new_log_folder()
        with scratch_folder() as scratch:
            for config, modes in jobs:
                self._announce(config)
                try:
                    run = Run(config, self._results, self._progress, logs)
                    run.execute(modes, scratch / "reference_data", partial(self._keep, config))
                except (UsageError, ModelFailure) as error:
                    self._fail(config, error)

    def _fail(self, config: RunConfig, error: Exception) -> None:
        """Record a config's error and count its cells as done. Outside a sweep, raise it."""
        if not self._results.is_sweep:
            raise error
        self._failures.append(error)
        self._results.errors.append(f"{config}: {error}")
        self._errors_before = len(self._results.errors)
        self._done += len(self._left[id(config)][1])

    def _announce(self, config: RunConfig | str) -> None:
        """Show a sweep's progress: the next cell, and an estimate of the time left."""
        if self._results.is_sweep and self.has_cells_left:
            timed, left = self._done - self._done_before, len(self._cells) - self._done
            seconds_left = (time.monotonic() - self._began) * left / timed if timed else None
            self._progress.cell(self._done + 1, len(self._cells), str(config), seconds_left)

    def _receive(
        self, config: RunConfig, mode: Mode, rows: list[Row], hashes: Identity, errors: list[str]
    ) -> None:
        """Keep a cell that a cluster's node has finished."""
        self._results.errors += errors
        self._keep(config, mode, rows, hashes, True)
        if not self._left[id(config)][1]:
            self._announce("on the cluster")

    def _keep(
        self, config: RunConfig, mode: Mode, rows: list[Row], hashes: Identity, is_complete: bool
    ) -> None:
        """Add a cell's rows to the results, and save them if the cell is complete.

        `hashes` are the hashes of the model and data that it loaded.
        """
        keys, results = self._left[id(config)][1], self._results
        for row in rows:
            row.cell = keys[mode]
        if rows and self._identities:
            results.cells[keys[mode]] = self._identities[keys[mode]] | hashes
        order = {key: index for index, key in enumerate(self._cells)}
        results.rows[:] = sorted(results.rows + rows, key=lambda row: order[str(row.cell)])
        self._unappended += rows
        _share_matmul_rate(results.rows, config.target)
        if is_complete:
            key = keys.pop(mode)
            # A cell with an error or a failed install stays unfinished, so `--resume` retries it.
            if len(results.errors) == self._errors_before and not has_failed_install(rows):
                results.finished_cells.append(key)
            self._errors_before = len(results.errors)
            self._done += 1
            try:
                self.save(is_last=False)
            # Only warn here. The last save tries again, and fails the command.
            except WriteFailure as error:
                self._progress.step(f"Warning: {error}")
            if keys:
                self._announce(config)

    def save(self, is_last: bool) -> None:
        """Write the output files. Slow outputs and streams are written only if `is_last`."""
        results, outputs = self._results, self._study.outputs
        WORKLOADS[self._study.configs[0].command].conclude(results)
        # Write nothing until there is a result, so as not to replace an earlier run's file.
        has_findings = any(
            row.phases or row.training or row.test or row.parity.verdict != Verdict.SKIPPED
            for row in results.rows
        )
        has_findings |= has_failed_install(results.rows)
        if not (results.rows and (results.finished_cells or has_findings)):
            return
        if not is_last:
            # Mark it as interrupted, so that the file of a killed run does not look complete.
            results = replace(results, interrupted=self.has_cells_left)
        writers: dict[str, Callable[[Path], None]] = {
            "json": partial(write_json, results),
            "csv": partial(write_csv, [results]),
            "csv_file": self._append,
        }
        if is_last:
            # These outputs take too long to write after each cell.
            from samegraph.reports.page import write_page, write_picture  # slow to import

            writers["html"] = partial(write_page, [results])
            writers["trace"] = partial(write_trace, results)
            if any(row.training and row.training.losses for row in results.rows):
                writers["svg"] = partial(write_picture, [results])
        write_each(
            partial(write, outputs[name])
            for name, write in writers.items()
            if name in outputs and (is_last or not is_stream(outputs[name]))
        )

    def _append(self, path: Path) -> None:
        if self._unappended:
            added = replace(self._results, rows=self._unappended)
            append_lines(csv_lines([added], is_appended=True), path)
            self._unappended = []
