"""Compares two runs, cell by cell.

A machine's speed may drift between runs. The drift probe, fixed work that uses no framework, is
timed in each round to measure that. A row stores these times as `yardstick_ms`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from statistics import median

from samegraph.config.identity import machine_differences
from samegraph.enums import Status, Verdict
from samegraph.privacy import without_home
from samegraph.results.records import Row, RunResults
from samegraph.stats.drift import UNKNOWN_DRIFT, ratio_across_runs
from samegraph.stats.intervals import Estimate
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import describe_settings, format_values, settings, varying
from samegraph.tables.table import Line, Table


@dataclass(frozen=True)
class Change:
    """How the time of one backend's phase changed. `ratio` is new over old."""

    old: Row
    new: Row
    phase: str
    ratio: Estimate
    drift: float | None
    """The drift probe's new time over its old time, if the two can be compared."""

    def exceeds(self, threshold: float) -> bool:
        """Whether the whole confidence interval shows a slowdown of more than `threshold`."""
        return self.ratio.interval is not None and self.ratio.interval[0] > 1 + threshold

    def verdict(self, threshold: float) -> str:
        """The change in words. A slowdown that exceeds `threshold` is in capitals."""
        if self.ratio.interval is None:
            return "too few rounds"
        if self.ratio.interval[0] > 1:
            return "SLOWER" if self.exceeds(threshold) else "slower"
        return "faster" if self.ratio.interval[1] < 1 else "no detectable change"


@dataclass
class Changes:
    """All the differences between two runs."""

    found: list[Change] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    """Messages about what was timed in the old run, but fails in the new run."""
    notes: list[str] = field(default_factory=list)

    def table(self, threshold: float) -> Table:
        """The old and new times side by side. There must be at least one change."""
        differing = varying([change.new for change in self.found])
        names = [name for name in settings(self.found[0].new) if name in (*differing, "batch_size")]
        by_heading: dict[str, list[Line]] = {}
        for change in self.found:
            heading = f"{change.new.model}, {describe_settings(change.new, names)}, {change.phase}"
            times = [(row.phases or {})[change.phase].median_ms for row in (change.old, change.new)]
            interval = " to ".join(f"{end - 1:+.0%}" for end in change.ratio.interval or ())
            cells = *map(figure, times), f"{change.ratio.value - 1:+.0%}", interval
            line = (f"  {change.new.label}", *cells, change.verdict(threshold))
            by_heading.setdefault(heading, []).append(line)
        lines = [line for heading, own in by_heading.items() for line in (heading, *own)]
        header = ("", "Old ms", "New ms", "Change", "95% interval", "")
        return Table("Changes", header, "<>>>><", lines)


def changes_between(old: RunResults, new: RunResults) -> Changes:
    """Match the rows of two runs by model, backend and settings, and compare their times."""
    changes = Changes()
    before, after = _by_identity(old), _by_identity(new)
    if differences := machine_differences(old.environment, new.environment):
        changes.notes.append(f"The machines differ: {'; '.join(differences)}.")
    # `yardstick` names the NumPy release that the probe ran on. The probe measures only the CPU.
    is_same_probe = old.environment.get("yardstick") == new.environment.get("yardstick")
    may_use_probe = is_same_probe and not differences
    for key, row in before.items():
        if key in after:
            _compare_rows(changes, row, after[key], may_use_probe and row.device == "cpu")
    for name, own, other in (("old", before, after), ("new", after, before)):
        if alone := [_row_name(row) for key, row in own.items() if key not in other]:
            more = f", and {len(alone) - 5} more" if len(alone) > 5 else ""
            changes.notes.append(f"Only in the {name} run: {'; '.join(alone[:5])}{more}.")
    if drifts := [change.drift for change in changes.found if change.drift]:
        span = " to ".join(dict.fromkeys(f"{x - 1:+.0%}" for x in (min(drifts), max(drifts))))
        changes.notes.append(f"The drift probe's time changed by {span}; intervals include that.")
    if len(drifts) < len(changes.found):
        share = f"{UNKNOWN_DRIFT - 1:.0%}"
        changes.notes.append(f"Where drift could not be measured, intervals allow {share} for it.")
    changes.broken += new.errors
    if new.interrupted:
        changes.broken.append("the new run did not finish")
    changes.notes = list(dict.fromkeys(changes.notes))
    return changes


def _by_identity(results: RunResults) -> dict[tuple[object, ...], Row]:
    """The rows by model, backend and settings. Rows that share all of these are numbered."""
    rows = {}
    seen = Counter[tuple[str, ...]]()
    for row in results.rows:
        kind = row.device.partition(":")[0]
        # Blank the seed and inputs, so that rows match by what they computed, whatever the data.
        plain = replace(row, seed=0, recorded_inputs=None, input_values={}, stored_precision=None)
        words = without_home(row.model), row.label, row.mode, kind, *settings(plain).values()
        key = tuple(word.lower() for word in words)
        seen[key] += 1
        rows[*key, seen[key]] = row
    return rows


def _row_name(row: Row) -> str:
    size = describe_settings(row, ("batch_size", "threads"))
    return f"{row.model}, {size}, {row.label} ({row.mode})"


def _compare_rows(changes: Changes, old: Row, new: Row, may_use_probe: bool) -> None:
    if old.status != Status.OK:
        changes.notes.append(f"Not compared: {_row_name(old)} was {old.status}.")
        return
    if new.status != Status.OK:
        changes.broken.append(f"{_row_name(new)} is now {new.problem}")
        return
    if old.graph != new.graph:
        changes.notes.append(f"The graphs of {new.model} differ: it is not the same network.")
    if old.input_values != new.input_values:
        values = " to ".join(format_values(row) or "unrecorded" for row in (old, new))
        changes.notes.append(f"The input values of {new.model} went from {values}.")
    if old.version != new.version:
        changes.notes.append(f"{new.label} ({new.mode}) went from {old.version} to {new.version}.")
    if old.cpu_operators != new.cpu_operators:
        ops = " to ".join(", ".join(row.cpu_operators) or "none" for row in (old, new))
        changes.notes.append(f"The operators on the CPU of {_row_name(new)} went from {ops}.")
    if Verdict.SKIPPED in (old.parity.verdict, new.parity.verdict):
        changes.notes.append("UNVERIFIED: the parity gate was skipped in one run or both.")
    for name, before in (old.phases or {}).items():
        if (after := (new.phases or {}).get(name)) is None:
            changes.notes.append(f"Only in the old run: the {name} of {_row_name(old)}.")
            continue
        pairs = (after.samples_ms, new.yardstick_ms), (before.samples_ms, old.yardstick_ms)
        has_probes = may_use_probe and all(len(rounds) == len(each) for rounds, each in pairs)
        probes = (new.yardstick_ms, old.yardstick_ms) if has_probes else None
        drift = median(new.yardstick_ms) / median(old.yardstick_ms) if has_probes else None
        ratio = ratio_across_runs(after.samples_ms, before.samples_ms, probes)
        changes.found.append(Change(old, new, name, ratio, drift))
