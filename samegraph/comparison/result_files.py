"""Compares the result files of two runs, row by row.

A machine's speed may drift between runs. The drift probe, fixed work that uses no framework, is
timed in each round to measure that. A row stores these times as `yardstick_ms`.
"""

from collections import Counter
from dataclasses import replace
from statistics import median

from samegraph.comparison.speed import speed_change
from samegraph.config.identity import machine_differences
from samegraph.enums import Status, Verdict
from samegraph.privacy import without_home
from samegraph.results.comparison import Comparison
from samegraph.results.records import Row, RunResults
from samegraph.stats.drift import UNKNOWN_DRIFT, ratio_across_runs
from samegraph.tables.grouping import describe_settings, format_values, settings, varying

_Rows = dict[tuple[object, ...], Row]
"""Rows by what they are matched on."""
_MAX_LISTED = 5


def compare_runs(old: RunResults, new: RunResults, comparison: Comparison) -> None:
    """Match two runs' rows by model, backend and settings, and fill in `comparison`.

    If each run has only one model, the two are compared whatever their names.
    """
    uses_names = len(_model_names(old)) > 1 or len(_model_names(new)) > 1
    before, after = _by_identity(old, uses_names), _by_identity(new, uses_names)
    if differences := machine_differences(old.environment, new.environment):
        comparison.notes.append(f"The machines differ: {'; '.join(differences)}.")
    # `yardstick` names the NumPy release that the probe ran on.
    is_same_probe = old.environment.get("yardstick") == new.environment.get("yardstick")
    pairs = [(row, after[key]) for key, row in before.items() if key in after]
    working = _working_pairs(pairs, new.counted_rows(), comparison)
    for pair in working:
        comparison.notes += _other_differences(*pair)
    _compare_times(working, is_same_probe and not differences, uses_names, comparison)
    _report_unmatched(before, after, new, comparison)
    comparison.failures += new.errors
    if new.interrupted:
        comparison.failures.append("The new run did not finish.")
    if not comparison.speed:
        cause = "no backend was timed with the same model and settings in both runs"
        if uses_names and _model_names(old).isdisjoint(_model_names(new)):
            cause = "the runs have no model's name in common"
        comparison.failures.append(f"Nothing could be compared: {cause}.")
    comparison.notes = list(dict.fromkeys(comparison.notes))


def _model_names(results: RunResults) -> set[str]:
    return {without_home(row.model) for row in results.rows}


def _by_identity(results: RunResults, uses_names: bool) -> _Rows:
    """The rows by model, backend and settings. Rows that share all of these are numbered."""
    rows: _Rows = {}
    seen = Counter[tuple[str, ...]]()
    for row in results.rows:
        model = without_home(row.model) if uses_names else ""
        kind = row.device.partition(":")[0]
        # Blank the seed and inputs, so that rows match by what they computed, whatever the data.
        plain = replace(row, seed=0, recorded_inputs=None, input_values={}, stored_precision=None)
        # Match the inputs by their shapes, whatever their names.
        plain.shapes = {str(n): shape for n, shape in enumerate(sorted(row.shapes.values()))}
        words = model, row.label, row.mode, kind, *settings(plain).values()
        key = tuple(word.lower() for word in words)
        seen[key] += 1
        rows[*key, seen[key]] = row
    return rows


def _row_name(row: Row) -> str:
    size = describe_settings(row, ("batch_size", "shapes", "threads"))
    return f"{row.model}, {size}, {row.label} ({row.mode})"


def _listed(rows: list[Row]) -> str:
    more = f", and {len(rows) - _MAX_LISTED} more" if len(rows) > _MAX_LISTED else ""
    return "; ".join(map(_row_name, rows[:_MAX_LISTED])) + more


def _working_pairs(
    pairs: list[tuple[Row, Row]], counted: list[Row], comparison: Comparison
) -> list[tuple[Row, Row]]:
    """Return the pairs that succeeded in both runs, and report the others.

    `counted` are the new run's rows that fail it unless they are ok.
    """
    working = []
    for old, new in pairs:
        if old.status != Status.OK and new.status != Status.OK and new in counted:
            comparison.failures.append(f"{_row_name(new)} is {new.problem}")
        elif old.status != Status.OK:
            comparison.notes.append(f"Not compared: {_row_name(old)} was {old.status}.")
        elif new.status != Status.OK:
            comparison.failures.append(f"{_row_name(new)} is now {new.problem}")
        else:
            working.append((old, new))
    return working


def _report_unmatched(before: _Rows, after: _Rows, new: RunResults, comparison: Comparison) -> None:
    """Report the rows that only one run has. A vanished row fails, and so does a new failure."""
    vanished = [row for key, row in before.items() if key not in after]
    if worked := [row for row in vanished if row.status == Status.OK]:
        comparison.failures.append(f"Missing from the new run: {_listed(worked)}.")
    if failed := [row for row in vanished if row.status != Status.OK]:
        comparison.notes.append(f"Only in the old run, where it failed: {_listed(failed)}.")
    added = [row for key, row in after.items() if key not in before]
    if added:
        comparison.notes.append(f"Only in the new run: {_listed(added)}.")
    for row in replace(new, rows=added).counted_rows():
        if row.status != Status.OK:
            comparison.failures.append(f"{_row_name(row)} is {row.problem}")


def _other_differences(old: Row, new: Row) -> list[str]:
    """Notes on what differs between two rows, besides their times."""
    notes = []
    if without_home(old.model) != without_home(new.model):
        notes.append(f"The old run's model is {old.model}, and the new run's is {new.model}.")
    if old.graph != new.graph:
        notes.append(f"The graphs of {new.model} differ: it is not the same network.")
    if old.input_values != new.input_values:
        values = " to ".join(format_values(row) or "unrecorded" for row in (old, new))
        notes.append(f"The input values of {new.model} went from {values}.")
    if old.version != new.version:
        notes.append(f"{new.label} ({new.mode}) went from {old.version} to {new.version}.")
    if old.cpu_operators != new.cpu_operators:
        ops = " to ".join(", ".join(row.cpu_operators) or "none" for row in (old, new))
        notes.append(f"The operators on the CPU of {_row_name(new)} went from {ops}.")
    if Verdict.SKIPPED in (old.parity.verdict, new.parity.verdict):
        notes.append("UNVERIFIED: the parity gate was skipped in one run or both.")
    return notes


def _compare_times(
    pairs: list[tuple[Row, Row]], may_use_probe: bool, uses_names: bool, comparison: Comparison
) -> None:
    """Add each phase's change to `comparison.speed`, with notes on the drift between the runs."""
    differing = varying([new for _, new in pairs]) if pairs else []
    drifts = []
    for old, new in pairs:
        heading = [new.model if uses_names else "", describe_settings(new, differing)]
        for name, before in (old.phases or {}).items():
            if (after := (new.phases or {}).get(name)) is None:
                missing = f"Missing from the new run: the {name} time of {_row_name(old)}."
                comparison.failures.append(missing)
                continue
            probes = None
            timed = (after.samples_ms, new.yardstick_ms), (before.samples_ms, old.yardstick_ms)
            has_probes = all(len(rounds) == len(probe) for rounds, probe in timed)
            if may_use_probe and has_probes and old.device == "cpu":  # it measures only the CPU
                probes = new.yardstick_ms, old.yardstick_ms
                drifts.append(median(new.yardstick_ms) / median(old.yardstick_ms))
            ratio = ratio_across_runs(after.samples_ms, before.samples_ms, probes)
            change = speed_change(old, new, name, ratio, comparison.threshold)
            change.settings = ", ".join(filter(None, heading))
            comparison.speed.append(change)
    notes = comparison.notes
    if drifts:
        span = " to ".join(dict.fromkeys(f"{x - 1:+.0%}" for x in (min(drifts), max(drifts))))
        notes.append(f"The drift probe's time changed by {span}; intervals include that.")
    if len(drifts) < len(comparison.speed):
        share = f"{UNKNOWN_DRIFT - 1:.0%}"
        notes.append(f"Where drift could not be measured, intervals allow {share} for it.")
