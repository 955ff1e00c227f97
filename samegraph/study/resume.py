"""`--resume`: keeps the cells of an earlier result file that match the current options.

A cell's identity is a dict of its options and file hashes (see `cell_identity`). Its key is the
hash of that dict. A stored identity also has the hashes of the loaded model and data.
"""

from pathlib import Path

from samegraph.config.identity import Identity, differences, machine_differences
from samegraph.enums import Mode, Status
from samegraph.errors import UsageError
from samegraph.files.cache import new_log_folder
from samegraph.progress import Progress
from samegraph.results.files import read_results
from samegraph.results.records import Row, RunResults
from samegraph.run_config import RunConfig
from samegraph.study import resume_from_rows
from samegraph.study.run import Run
from samegraph.study.study import Study, cell_identity
from samegraph.tables.grouping import grouped
from samegraph.workloads.cells.timing import CUT_SHORT


def resume(study: Study, results: RunResults, progress: Progress | None) -> None:
    """Put the earlier file's finished cells into `results`, or refuse it and say what changed.

    Without `progress`, as in a dry run, nothing is loaded: only options and files are compared.
    """
    path = study.outputs["json"]
    earlier, unknown = read_results(path)
    if unknown:
        raise UsageError(f"--resume: {path} has the key {unknown[0]!r}, which would be lost")
    # An early result file has no identities, and may count its cores differently.
    if not earlier.cells:
        resume_from_rows.recount_cores(earlier.environment, results.environment)
    if changes := machine_differences(earlier.environment, results.environment):
        raise UsageError(f"--resume: {path} comes from a machine with {'; '.join(changes)}")
    # Drop the warning about interrupted rounds, since that cell will run again.
    results.warnings = [text for text in earlier.warnings if not text.endswith(CUT_SHORT)]
    matcher = _Matcher(study, path, progress)
    rows_by_cell = grouped(earlier.rows, lambda row: row.cell)
    for old_key, rows in rows_by_cell.items():
        stored = earlier.cells.get(str(old_key))
        if old_key not in earlier.finished_cells or has_failed_install(rows):
            # The cell will run again. This call only raises if the options have changed.
            matcher.candidates(stored, rows)
        elif (key := matcher.match(stored, rows)) is None:
            results.warnings.append(
                f"{_named(rows[0])} was run again: its earlier result may be of other weights,"
                " inputs or settings."
            )
        elif key not in results.finished_cells:
            for row in rows:
                row.cell = key
            results.rows += rows
            results.finished_cells.append(key)
            results.cells |= {key: stored} if stored else {}
    # Also keep finished cells without rows: the training cell of a model that cannot be trained.
    without_rows = [key for key in earlier.finished_cells if key not in rows_by_cell]
    results.finished_cells += [key for key in without_rows if key in matcher.cells]
    has_work = len(results.finished_cells) < len(matcher.cells)
    results.runs = earlier.runs + 1 if has_work and results.rows else earlier.runs
    for name in ("samegraph", "commit", "os"):
        if has_work and earlier.environment.get(name) != (now := results.environment[name]):
            results.warnings.append(f"Later cells ran with another {name}: {now}.")
    results.environment = earlier.environment


def has_failed_install(rows: list[Row]) -> bool:
    """Whether a framework could not be installed, in which case `--resume` repeats the cell."""
    return any(row.status == Status.UNAVAILABLE for row in rows)


def _named(row: Row) -> str:
    return f"{row.model} at batch {row.batch_size} ({row.mode})"


class _Matcher:
    """Finds the cell of this study that an earlier cell's rows belong to."""

    def __init__(self, study: Study, path: Path, progress: Progress | None) -> None:
        self.cells = study.cells()
        self._path, self._progress = path, progress
        self._wanted = {key: cell_identity(*cell) for key, cell in self.cells.items()}
        for identity in self._wanted.values():
            # Ignore the data set's path, which may change. Its samples' hashes are compared.
            identity.pop("--data-dir", None)
        self._confirmed: set[tuple[object, ...]] = set()
        """The (model, seed, mode) of each model whose hashes have matched the earlier file's."""
        self._releases: dict[str | None, str | None] = {}
        """The version of each framework now, or None if it does not start."""
        self._has_frameworks = study.cluster is None
        """Whether the frameworks run on this machine, so that their versions can be read."""

    def candidates(self, stored: Identity | None, rows: list[Row]) -> list[str]:
        """The keys of the cells with the same options and files. Raises if there is none."""
        changes = {}
        for key, wanted in self._wanted.items():
            if stored:
                changes[key] = differences(resume_from_rows.LATER_FLAGS | stored, wanted)
            else:
                changes[key] = resume_from_rows.differences_from(rows, self.cells[key][0], wanted)
        if all(changes.values()):
            raise self._refusal(rows[0], min(changes.values(), key=len))
        return [key for key, found in changes.items() if not found]

    def match(self, stored: Identity | None, rows: list[Row]) -> str | None:
        """The key of the cell that these rows finish, or None if it has to be run again."""
        for key in self.candidates(stored, rows):
            config, mode = self.cells[key]
            hashes = self._hashes(config, mode, is_always_loaded=stored is None)
            problems = differences(stored or resume_from_rows.hashes_of(rows), hashes)
            # The zoo is the set of built-in networks.
            if problems and config.model.kind == "zoo" and not (config.data or config.shapes):
                # Run it again: a samegraph release changed the network, and no option undoes that.
                return None
            if not problems:
                self._confirmed.add((config.model, config.target.seed, mode))
                self._check_releases(config, rows)
                is_kept = stored or resume_from_rows.can_be_kept(config, rows, hashes)
                return key if is_kept else None
        raise self._refusal(rows[0], problems)

    def _hashes(self, config: RunConfig, mode: Mode, is_always_loaded: bool) -> Identity:
        """The hashes of the loaded model and data, or {} where loading can be skipped.

        It is skipped in a dry run, and, if there is no data set, for an ONNX file or a model that
        has already matched.
        """
        is_confirmed = (config.model, config.target.seed, mode) in self._confirmed
        is_known = (config.model.kind == "onnx" or is_confirmed) and config.data is None
        if self._progress is None or (is_known and not is_always_loaded):
            return {}
        return self._run(config, self._progress).hashes(mode)

    def _check_releases(self, config: RunConfig, rows: list[Row]) -> None:
        """Refuse to resume if a framework's version differs from the one in the rows."""
        if self._progress is None or not self._has_frameworks:
            return
        backends = {backend.label: backend for backend in config.backends}
        for row in (row for row in rows if row.version and row.label in backends):
            if row.framework not in self._releases:
                run = self._run(config, self._progress)
                self._releases[row.framework] = run.framework_version(backends[row.label], row.mode)
            if (now := self._releases[row.framework]) not in (None, row.version):
                raise self._refusal(row, [f"{row.framework} {row.version}, not {now}"])

    def _run(self, config: RunConfig, progress: Progress) -> Run:
        return Run(config, RunResults(environment={}), progress, new_log_folder())

    def _refusal(self, row: Row, changes: list[str]) -> UsageError:
        return UsageError(
            f"--resume: {self._path} holds {_named(row)} with {'; '.join(changes)};"
            " run it as it was, or give another --json"
        )
