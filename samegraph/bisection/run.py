"""Carries out one search: the trials, and then the diagnosis of the first bad release."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from samegraph.bisection.bug_report import SCRIPT, ScriptWriter, script_passes
from samegraph.bisection.crash import find_crashing_nodes
from samegraph.bisection.environments import TemporaryInstalls
from samegraph.bisection.groups import NodesAtFault
from samegraph.bisection.release_range import ReleaseRange
from samegraph.bisection.search import next_release, update_changes
from samegraph.bisection.slowdown import find_slow_nodes
from samegraph.bisection.trials import fails_on_the_model, timed, trial_of, verified, with_config
from samegraph.config.identity import key_of, of_machine
from samegraph.config.settings import Use
from samegraph.enums import Mode, Verdict
from samegraph.errors import Failure, ModelFailure
from samegraph.files.cache import cache_folder
from samegraph.files.new_folder import new_folder
from samegraph.parity.distance import MIN_BOUND
from samegraph.parity.reference_data import ReferenceData, load_case
from samegraph.parity.reproducer import save_reproducer, with_inputs
from samegraph.plugins import whole_code_digest
from samegraph.reports.bisection import readme
from samegraph.results.bisection import Bisection, Outcome
from samegraph.results.files import load_results_file, write_json
from samegraph.results.records import Parity
from samegraph.run_config import BackendSpec
from samegraph.workloads.cells.cell import PreparedRun


class Search:
    """Fills in a `Bisection`, and adds a row to the run's results for each release."""

    def __init__(
        self,
        run: PreparedRun,
        releases: ReleaseRange,
        found: Bisection,
        installs: TemporaryInstalls,
    ) -> None:
        self._run, self._releases, self._found = run, releases, found
        self._installs = installs
        self._context, self._results = run.context, run.context.results
        self._file = cache_folder("bisections") / f"{self._key()}.json"
        """Holds the outcomes so far, for `--resume`."""

    def _key(self) -> str:
        """A hash of all that the outcomes depend on."""
        mode, backend = self._run.modes[0], self._releases.at(self._releases.first).definition
        return key_of(
            {
                **self._context.config.settings.key(Use.VERDICT_KEY, mode),
                **of_machine(self._results.environment),
                **self._context.prepared.for_mode(mode).hashes(),
                "file": self._context.prepared.file_hash,
                "--mode": mode,
                "--backends": [self._found.backend, *self._found.releases],
                "--threshold": self._found.threshold,
                "samegraph": whole_code_digest(backend.converter, backend.runners[mode].plugin),
            }
        )

    def resume(self) -> None:
        """Adopt the last run's outcomes, but for the releases that were skipped or undecided."""
        earlier = load_results_file(self._file) if self._file.exists() else None
        if earlier is None or earlier.bisect is None:
            self._results.warn("--resume found no earlier run of this search.")
            return
        for trial, row in zip(earlier.bisect.trials, earlier.rows, strict=True):
            if trial.outcome not in (Outcome.SKIPPED, Outcome.UNDECIDED):
                self._found.trials.append(trial)
                self._results.rows.append(row)
        self._found.baseline = earlier.bisect.baseline
        update_changes(self._found)

    def try_releases(self) -> None:
        """Try releases until each change lies between two neighbours, or none is left."""
        data = ReferenceData(self._context.reference_data(self._run.modes[0]))
        if error := data.reference_error:
            raise ModelFailure(f"no release can pass the parity gate: {error.detail}")
        found = self._found
        with ExitStack() as installed:
            if found.baseline:
                installed.enter_context(
                    self._installs.environment(self._releases.at(found.baseline))
                )
            while release := next_release(found):
                with ExitStack() as own:
                    own.enter_context(self._installs.environment(self._releases.at(release)))
                    self._try(release)
                    if release == found.baseline:
                        installed.enter_context(own.pop_all())

    def _try(self, release: str) -> None:
        found, backend = self._found, self._releases.at(release)
        run = with_config(self._run, diagnoses=False)
        if found.threshold is not None and found.baseline in found.between(None, release):
            baseline = self._releases.at(str(found.baseline))
            trial, row = timed(run, release, baseline, backend, found.threshold)
        else:
            row = verified(run, backend)
            trial = trial_of(release, row)
        if fails_on_the_model(row) and found.ran_before(release):
            trial.outcome = Outcome.BROKEN
        if found.threshold is not None and not found.baseline and trial.outcome == Outcome.GOOD:
            found.baseline = release
        found.trials.append(trial)
        self._results.rows.append(replace(row, cell=release))
        update_changes(found)
        write_json(self._results, self._file)
        count = f"{len(found.trials)} of {len(found.releases)} releases tried"
        self._context.progress.note(f"{backend.label}: {trial.outcome} ({count})")

    def diagnose(self, output: Path) -> None:
        """Find the nodes and passes at fault in the first bad release, and write the bug report."""
        if first_bad := self._found.first_bad:
            explain = {
                Outcome.WRONG: self._explain_wrong_result,
                Outcome.SLOWER: self._explain_slowdown,
                Outcome.BROKEN: self._explain_crash,
            }[self._found.outcomes[first_bad]]
            index = [trial.release for trial in self._found.trials].index(first_bad)
            with self._installs.environment(backend := self._releases.at(first_bad)):
                explain(backend, index, output)

    def _explain_wrong_result(self, backend: BackendSpec, index: int, output: Path) -> None:
        """`index` is that of the release's trial and row."""
        found = self._found
        row = verified(with_config(self._run, reproducers=self._run.scratch), backend)
        if row.parity.verdict != Verdict.FAIL:
            again = row.problem or "it passed"
            raise ModelFailure(f"{backend.label} was wrong, but on a second check: {again}")
        found.passes = row.parity.passes
        found.nodes = row.parity.bad_nodes or list(filter(None, [row.parity.first_bad_node]))
        if row.parity.reproducer:
            add_script = partial(self._add_checking_script, backend, row.parity)
            self._write_report(Path(row.parity.reproducer), output, add_script)
            row.parity.reproducer = found.reproducer
        self._results.rows[index] = replace(row, cell=found.first_bad)
        found.trials[index].detail = row.parity.detail or ""

    def _explain_slowdown(self, backend: BackendSpec, index: int, output: Path) -> None:
        good = self._releases.at(str(self._found.baseline))
        with self._installs.environment(good):
            if group := self._trace(find_slow_nodes, good, backend):
                reproducer = self._record(group, index, compared_with=good.label)
                self._write_report(reproducer, output, partial(self._add_timing_script, backend))

    def _explain_crash(self, backend: BackendSpec, index: int, output: Path) -> None:
        good = self._releases.at(str(self._found.last_good))
        parity = Parity(direction="backward" if self._run.modes[0] == Mode.TRAIN else "forward")
        with self._installs.environment(good):
            if group := self._trace(find_crashing_nodes, good, backend):
                add_script = partial(self._add_checking_script, backend, parity)
                self._write_report(self._record(group, index), output, add_script)

    def _trace(
        self, find: Callable[..., NodesAtFault], good: BackendSpec, bad: BackendSpec
    ) -> NodesAtFault | None:
        """Run a search for the nodes at fault. If it fails, warn and return None."""
        try:
            return find(self._context, self._run.modes[0], good, bad, self._run.scratch / "groups")
        except (Failure, ModelFailure) as error:
            self._results.warn(f"The fault could not be traced to its nodes: {error}")
            return None

    def _record(self, group: NodesAtFault, index: int, compared_with: str | None = None) -> Path:
        """Add the nodes to the findings, and save their reproducer. Returns its folder."""
        found, context, trial = self._found, self._context, self._found.trials[index]
        found.nodes, found.passes = group.names, group.passes
        trial.detail = "; ".join(filter(None, [trial.detail, group.detail]))
        parity = Parity(first_bad_node=group.names[0], detail=trial.detail)
        row = replace(self._results.rows[index], parity=parity)
        case = load_case(group.case, context.config.target.precision)
        case = with_inputs(case, context.prepared.for_mode(self._run.modes[0]).graph)
        return save_reproducer(row, case, self._run.scratch, compared_with=compared_with)

    def _write_report(
        self, reproducer: Path, output: Path, add_script: Callable[[Path], None]
    ) -> None:
        with new_folder(output) as draft:
            shutil.copytree(reproducer, draft, dirs_exist_ok=True, copy_function=shutil.copyfile)
            try:
                add_script(draft)
            except Failure as error:
                self._results.warn(f"The script for the bug report is incomplete: {error}")
            about_the_nodes = (reproducer / "README.txt").read_text(encoding="utf-8")
            text = readme(self._found, about_the_nodes, has_script=(draft / SCRIPT).exists())
            (draft / "README.txt").write_text(text, encoding="utf-8")
        self._found.reproducer = str(output)

    def _add_timing_script(self, bad: BackendSpec, folder: Path) -> None:
        if self._run.modes[0] == Mode.INFER:
            writer = ScriptWriter(self._context, bad, self._releases.series, folder)
            writer.for_outputs(is_timed=True)

    def _add_checking_script(self, bad: BackendSpec, parity: Parity, folder: Path) -> None:
        """Write the script, and run it on the first bad release and on a good one."""
        found, context = self._found, self._context
        allowed = parity.allowed or MIN_BOUND
        writer = ScriptWriter(context, bad, self._releases.series, folder, allowed)
        write = writer.for_gradients if parity.direction == "backward" else writer.for_outputs
        if parity.direction == "update" or not write():
            return
        context.progress.step(f"Trying {SCRIPT}")
        found.script_shows_fault = False  # also if a release no longer installs
        if script_passes(context, bad, folder):
            return
        if good_release := found.last_good or found.fixed_in:
            with self._installs.environment(good := self._releases.at(good_release)):
                found.script_shows_fault = script_passes(context, good, folder)
        else:
            found.script_shows_fault = True
