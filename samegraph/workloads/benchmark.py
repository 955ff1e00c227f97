"""`run` and `profile`: verify a model on each backend, and then time it."""

from typing import TYPE_CHECKING

from samegraph.config import options as opts
from samegraph.config.option_groups import OptionGroups
from samegraph.enums import PHASES, Mode, Status, Verdict
from samegraph.results.records import Phase, Row
from samegraph.tables.formatting import figure, plus_minus, ratio_figure, short_version
from samegraph.tables.grouping import Group, timed_rows
from samegraph.tables.ranks import RankedTime, ranked_times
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
        own = [group for group in groups if group.mode != Mode.GENERATE]
        return [] if is_verify_only(own) else [times_table(own, "Samples/s", "Batches/s")]


class Profiling(Benchmark):
    """The `profile` command: `run`, with the measurement `OperatorProfile`."""

    name = "profile"
    summary = "time each operator, with the backends side by side"
    examples = ("profile --model resnet18 --mode infer --trace trace.json",)
    takes_replicas = False

    def tables(self, groups: list[Group]) -> list[Table]:
        return []  # `OperatorProfile` supplies this command's tables


def times_table(groups: list[Group], *rates: str) -> Table:
    """Each phase's times, ratios and ranks. Rows that cannot be ranked come last.

    `rates` are the titles of the last columns: samples and batches per second, or tokens.
    """
    ranked: list[Line] = []
    unranked: list[Line] = []
    for group in groups:
        for name in PHASES[group.mode]:
            ranked += _ranked_lines(group, name)
            unranked += _unranked_lines(group, name)
    has_oom = any(row.status == Status.OUT_OF_MEMORY for group in groups for row in group.rows)
    return Table(
        "Times",
        ("Rank", "Backend", "Version", "Parity", "ms", "", "Ratio", "", *rates),
        "><<<><><" + ">" * len(rates),
        ranked + unranked,
        legend="OOM: out of memory." if has_oom else "",
        dispensable=("Batches/s", "Version"),
    )


def _ranked_lines(group: Group, name: str) -> list[Line]:
    """One phase's ranked rows under a heading, and then the backends that ran out of memory."""
    lines = [_time_cells(each.row, each.phase, each) for each in ranked_times(group, name)]
    blanks = 4 if group.mode == Mode.GENERATE else 5
    for row in group.rows:
        if row.status == Status.OUT_OF_MEMORY:
            lines.append(["", row.label, short_version(row.version), "", "OOM", *[""] * blanks])
    return [group.heading(name), *lines] if lines else []


def _unranked_lines(group: Group, name: str) -> list[Line]:
    """One phase's unranked rows, under a heading for each reason."""
    by_reason: dict[str, list[Line]] = {}
    for row, phase in timed_rows(group, name, is_ranked=False):
        reason = "partly on the CPU" if row.status == Status.OK else "parity did not pass"
        by_reason.setdefault(reason, []).append(_time_cells(row, phase))
    lines: list[Line] = []
    for reason, own in by_reason.items():
        lines += [f"{group.heading(name)}, NOT RANKED: {reason}", *own]
    return lines


def _time_cells(row: Row, phase: Phase, ranked: RankedTime | None = None) -> list[str]:
    ratio = ratio_interval = ""
    if ranked and ranked.ratio is not None:
        ratio = ratio_figure(ranked.ratio)
        if not ranked.is_baseline:
            ratio_interval = plus_minus(ranked.ratio, ranked.ratio_ci, ratio_figure)
    rates = [phase.samples_per_second, 1000 / phase.median_ms]
    return [
        ranked.rank if ranked else "",
        row.label,
        short_version(row.version),
        _VERDICT_MARKS.get(row.parity.verdict, row.parity.verdict),
        figure(phase.median_ms),
        plus_minus(phase.median_ms, phase.ci_ms),
        ratio,
        ratio_interval,
        *map(figure, [phase.tokens_per_second] if phase.tokens_per_second else rates),
    ]
