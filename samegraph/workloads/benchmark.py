"""`run` and `profile`: verify a model on each backend, and then time it."""

from typing import TYPE_CHECKING

from samegraph.config import options as opts
from samegraph.config.option_groups import OptionGroups
from samegraph.enums import PHASES, Mode, Status, Verdict
from samegraph.results.records import Phase, Row
from samegraph.tables.formatting import figure, plus_minus, short_version
from samegraph.tables.grouping import Group, timed_rows
from samegraph.tables.table import Line, Table
from samegraph.workloads.workload import Workload, is_verify_only

if TYPE_CHECKING:
    from samegraph.workloads.cells.cell import Cell, PreparedRun


_VERDICT_MARKS = {Verdict.FAIL: "FAIL", Verdict.INCONCLUSIVE: "unsure", Verdict.SKIPPED: "none"}
TIMING_GROUPS: OptionGroups = (opts.TimingOptions, opts.WarmUpOptions, opts.GateOptions)


class Benchmark(Workload):
    """The `run` command."""

    name = "run"
    summary = "verify a model on each backend, then time inference and training"
    examples: tuple[str, ...] = (
        "--model googlenet --backends all --device cuda:0",
        "--model net.onnx --backends pytorch,onnxruntime --mode infer",
        "--model resnet18 --batch-size 1,8,32 --json results.json",
    )
    option_groups: OptionGroups = (opts.ModeOptions, opts.OptimizerOptions, *TIMING_GROUPS)
    option_groups += (opts.ReplicaOptions, opts.DataOptions)

    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        from samegraph.workloads.cells.timing import TimingCell

        return TimingCell(run, mode)

    def tables(self, groups: list[Group]) -> list[Table]:
        return [] if is_verify_only(groups) else [_times_table(groups)]


class Profiling(Benchmark):
    """The `profile` command: `run`, with the measurement `OperatorProfile`."""

    name = "profile"
    summary = "time each operator, with the backends side by side"
    examples = ("profile --model resnet18 --mode infer --trace trace.json",)
    takes_replicas = False

    def tables(self, groups: list[Group]) -> list[Table]:
        return []  # `OperatorProfile` supplies this command's tables


def _times_table(groups: list[Group]) -> Table:
    """Each phase's times, ratios and ranks. Rows that cannot be ranked come last."""
    lines: list[Line] = []
    for is_ranked in (True, False):
        for group in groups:
            # Backends that ran out of memory are listed below each phase's ranked rows.
            oom_lines = [
                ["", row.label, short_version(row.version), "", "OOM", *[""] * 5]
                for row in group.rows
                if is_ranked and row.status == Status.OUT_OF_MEMORY
            ]
            for name in PHASES[group.mode]:
                by_heading = {group.heading(name): list(oom_lines)}
                for row, phase in reversed(timed_rows(group, name, is_ranked)):
                    heading = group.heading(name) + _why_not_ranked(row)
                    by_heading.setdefault(heading, []).insert(0, _time_cells(row, phase))
                for heading, cells in by_heading.items():
                    lines += [heading, *cells] if cells else []
    header = ("", "Backend", "Version", "Parity", "ms", "", "Ratio", "", "Samples/s", "Batches/s")
    has_oom = any(row.status == Status.OUT_OF_MEMORY for group in groups for row in group.rows)
    legend = "OOM: out of memory." if has_oom else ""
    # The last argument lists the columns to drop if the table is too wide.
    return Table("Times", header, "><<<><><>>", lines, legend, ("Batches/s", "Version"))


def _why_not_ranked(row: Row) -> str:
    if row.is_ranked:
        return ""
    reason = "partly on the CPU" if row.status == Status.OK else "parity did not pass"
    return f", NOT RANKED: {reason}"


def _time_cells(row: Row, phase: Phase) -> list[str]:
    is_baseline = row.label == phase.baseline
    return [
        f"{phase.rank or '':>2}{'=' if phase.tied else ' '}",
        row.label,
        short_version(row.version),
        _VERDICT_MARKS.get(row.parity.verdict, row.parity.verdict),
        figure(phase.median_ms),
        plus_minus(phase.median_ms, phase.ci_ms),
        "" if phase.ratio is None else f"{phase.ratio:.2f}",
        "" if phase.ratio is None or is_baseline else plus_minus(phase.ratio, phase.ratio_ci),
        figure(phase.samples_per_second),
        figure(1000 / phase.median_ms),
    ]
