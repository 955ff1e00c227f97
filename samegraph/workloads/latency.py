"""`latency`: percentiles of single inference calls, the cold start, and a recommendation."""

from dataclasses import replace
from typing import TYPE_CHECKING

from samegraph.config.mlperf import MULTI_STREAM_SAMPLES
from samegraph.config.option_groups import Options
from samegraph.config.options import DataOptions, LatencyOptions, TimingOptions
from samegraph.enums import Mode, Status
from samegraph.errors import UsageError
from samegraph.measurements.mlperf import ScenarioOptions
from samegraph.results.measures import Percentile
from samegraph.results.records import Phase, Row, RunResults
from samegraph.run_config import RunConfig
from samegraph.stats.percentiles import QUANTILES, min_samples
from samegraph.tables.formatting import figure, fits_plus_minus, plus_minus
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row
from samegraph.workloads.benchmark import TIMING_GROUPS
from samegraph.workloads.recommendation import p99_of, recommendation
from samegraph.workloads.workload import Workload

if TYPE_CHECKING:
    from samegraph.workloads.cells.cell import Cell, PreparedRun


class Latency(Workload):
    """The `latency` command."""

    name = "latency"
    summary = "measure latency percentiles, and recommend a configuration for serving"
    examples = (
        "latency --model net.onnx --backends onnxruntime,openvino --threads 1,4",
        "latency --model net.onnx --batch-size 1,8 --threads 1,2 --latency-bound 50",
        "latency --model resnet18 --scenario server --latency-bound 50",
    )
    option_groups = (LatencyOptions, *TIMING_GROUPS, DataOptions)
    modes = (Mode.INFER,)
    takes_replicas = False

    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        from samegraph.workloads.cells.latency import LatencyCell, LatencySearchCell

        if bound_ms := _search_bound(run.context.config.options):
            return LatencySearchCell(run, mode, bound_ms)
        return LatencyCell(run, mode)

    def check(self, config: RunConfig) -> None:
        super().check(config)
        if not _search_bound(config.options):
            return
        timing = config.options[TimingOptions]
        if config.settings.no_verify:
            raise UsageError("--latency-bound recommends only what is verified: drop --no-verify")
        if timing.resolution or timing.repeats > 1:
            raise UsageError(
                "--latency-bound plans its own rounds: drop --resolution and --repeats"
            )

    def conclude(self, results: RunResults) -> None:
        results.recommendation = recommendation(results.rows)

    def default_batch_size(self, options: Options) -> int:
        return MULTI_STREAM_SAMPLES if options[ScenarioOptions].scenario == "multi-stream" else 1

    def tables(self, groups: list[Group]) -> list[Table]:
        return [_percentiles(groups), _cold_starts(groups)]


def _search_bound(options: Options) -> float | None:
    """The p99 bound in ms, if the command is to recommend a configuration."""
    return None if options[ScenarioOptions].scenario else options[LatencyOptions].latency_bound


def _latency(row: Row) -> Phase | None:
    """The row's inference phase, if it ran under `latency` and succeeded."""
    phase = (row.phases or {}).get("inference")
    return phase if phase and phase.percentiles is not None and row.status == Status.OK else None


def _percentiles(groups: list[Group]) -> Table:
    """The table of percentiles. One with too few calls is withheld, and shown as a dash."""
    withheld: set[str] = set()

    def cells_of(row: Row) -> list[str] | None:
        if not (phase := _latency(row)):
            return None
        cells = [f"{sum(map(len, phase.samples_ms)):,}"]
        for name in QUANTILES:
            each = (phase.percentiles or {}).get(name)
            cells += [figure(each.ms), _spread(each)] if each else ["-", ""]
            if not each and row.latency_bound_ms is None:
                withheld.add(name)
        return cells

    header = ["Calls", *(word for name in QUANTILES for word in (name, ""))]
    table = table_by_row("Latency, ms", header, groups, cells_of)
    needs = ", ".join(f"{x} takes {min_samples(QUANTILES[x])}" for x in QUANTILES if x in withheld)
    legend = f"-: too few calls ({needs}, in six rounds or more); raise --samples." if needs else ""
    if any(x.latency_bound_ms and not p99_of(x) for group in groups for x in group.rows):
        legend += " -: it could not be recommended, so it made too few calls for this."
    if any("open" in line for line in table.lines if not isinstance(line, str)):
        legend += " open: the rounds disagree too much for an upper end; raise --rounds."
    return replace(table, legend=legend.strip())


def _spread(each: Percentile) -> str:
    """A percentile's interval as ±, or as its upper end if it is too lopsided for that."""
    low, high = each.ci_ms
    if low is None or high is None:
        return "open"
    if fits_plus_minus(each.ms, (low, high)):
        return plus_minus(each.ms, (low, high))
    return f"<{figure(high)}"


def _cold_starts(groups: list[Group]) -> Table:
    def cells_of(row: Row) -> list[str] | None:
        parts = [row.startup_seconds.get(name) for name in ("import", "conversion", "first_call")]
        total = sum(part or 0 for part in parts)
        is_measured = _latency(row) and row.started_alone
        return [figure(seconds, 1e-3) for seconds in (*parts, total)] if is_measured else None

    header = ("Import", "Load", "First call", "Total")
    return table_by_row("Cold start, ms", header, groups, cells_of)
