"""What a report says of each model, in whatever format it is shown."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samegraph.enums import Mode, Status, Verdict
from samegraph.measurements.registry import MEASUREMENTS
from samegraph.reports.program_tables import compute_table, layout_table
from samegraph.reports.scaling_tables import scaling_tables
from samegraph.results.records import Parity, Row, RunResults
from samegraph.tables.formatting import figure, flop_count
from samegraph.tables.grouping import (
    Group,
    described,
    format_shapes,
    format_values,
    grouped,
    groups_of,
    settings,
    varying,
)
from samegraph.tables.table import Table
from samegraph.workloads.registry import WORKLOADS
from samegraph.workloads.training_tables import describe_training

Facts = tuple[tuple[str, str], ...]
_MOST_NODES = 12
_BY_SIZE = "passed in fp32; in {}, rounding left only the size of some tensors to check in: {}"


@dataclass(frozen=True)
class Problem:
    text: str
    facts: Facts


@dataclass(frozen=True)
class Section:
    model: str
    facts: list[str]
    groups: list[Group]
    tables: list[Table]
    problems: list[Problem]


def sections(results: RunResults, top: int = 15) -> list[Section]:
    found = []
    for model, rows in grouped(results.rows, lambda row: row.model).items():
        groups = groups_of(rows)
        tables = _tables(groups, top)
        facts, problems = _facts(rows, results.environment), _problems(groups, results.is_sweep)
        if _is_partly_unverified(results.rows) and (labels := _unverified_labels(rows)):
            problems.insert(0, Problem(f"UNVERIFIED: {', '.join(labels)}.", ()))
        found.append(Section(model, facts, groups, tables, problems))
    return found


def _tables(groups: list[Group], top: int) -> list[Table]:
    tables = [table for workload in WORKLOADS.values() for table in workload.tables(groups)]
    tables += [*scaling_tables(groups), layout_table(groups), compute_table(groups)]
    tables += [table for measurement in MEASUREMENTS for table in measurement.tables(groups)]
    return [
        replace(table, lines=table.lines[: 1 + top]) if table.is_limited_by_top else table
        for table in tables
        if table.lines and (top or not table.is_limited_by_top)
    ]


def _measured(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.phases or row.training or row.test]


def _unverified_labels(rows: list[Row]) -> list[str]:
    return list(
        dict.fromkeys(x.label for x in _measured(rows) if x.parity.verdict == Verdict.SKIPPED)
    )


def _is_partly_unverified(rows: list[Row]) -> bool:
    verdicts = {row.parity.verdict for row in _measured(rows)}
    return "skipped" in verdicts and len(verdicts) > 1


def hardware(environment: dict[str, Any]) -> str:
    return str((environment.get("gpu") or {}).get("name") or environment.get("cpu") or "unknown")


def _facts(rows: list[Row], environment: dict[str, Any]) -> list[str]:
    row = next((row for row in rows if row.mode == Mode.TRAIN), rows[-1])
    differing = varying(rows)
    shared = [name for name in settings(row) if name not in differing]
    size = [f"{row.parameters:,} parameters"] * bool(row.parameters)
    left_out = {"shapes", "values", "threads"} | (set() if row.seed else {"seed"})
    size.append(described(row, (name for name in shared if name not in left_out)))
    if row.scaling and {"batch_size", "replicas"} <= {*shared}:
        size.append(f"global batch {row.scaling.global_batch_size:,}")
    work = [f"{row.layers:,} layer{'s' * (row.layers > 1)} with weights"] if row.layers else []
    if (forward := row.flops.get("forward") or row.flops.get("inference")) and "shapes" in shared:
        work.append(f"{flop_count(forward / row.batch_size)} per sample forward")
    where = [f"{row.device} ({hardware(environment)})", described(row, {"threads"} & {*shared})]
    where += [f"graph {row.graph[:19]}"] * (len({row.graph for row in rows}) == 1)
    if row.revision:
        where.append(f"revision {row.revision[:12]}")
    batch = str(row.batch_size) if "batch_size" in shared else "N"
    shapes = format_shapes(row, batch) if "shapes" in shared else ""
    inputs = [f"inputs: {shapes}"] * bool(shapes) + [f"loss: {row.loss}"] * bool(
        row.shapes and row.loss
    )
    if row.input_values and "values" in shared:
        inputs.insert(1, f"values: {format_values(row)}")
    first, *rest = (", ".join(filter(None, words)) for words in (size, work, where))
    return [first, *inputs, *filter(None, (describe_training(row), *rest))]


def _problems(groups: list[Group], is_sweep: bool) -> list[Problem]:
    """Each once, with the rows that have it in common."""
    sharing: dict[tuple[str, Facts], dict[str, list[str]]] = {}

    def add(row: Row, when: str, text: str, facts: Facts = ()) -> None:
        sharing.setdefault((text, facts), {}).setdefault(row.label, []).append(when)

    for group in groups:
        for row in group.rows:
            when = " at ".join(filter(None, (row.mode, group.label)))
            problem = row.problem or (row.parity.detail and f"unverified: {row.parity.detail}")
            if problem and not (is_sweep and row.status == Status.OUT_OF_MEMORY):
                add(row, when, problem, _bad_node(row.parity))
            if parts := row.parity.by_size_alone:
                add(row, when, _BY_SIZE.format(row.precision, ", ".join(parts)))
            for phase, reason in row.missing_phases.items():
                add(row, phase, f"not timed: {reason}")
            if row.training and row.training.resumed_at:
                add(row, when, f"resumed at step {row.training.resumed_at[-1]:,}")
            if row.max_batch and row.max_batch.reason:
                add(row, when, f"ended its search for the largest batch {row.max_batch.reason}")
    problems = []
    for (text, facts), where in sharing.items():
        who = ", ".join(f"{k} ({', '.join(dict.fromkeys(when))})" for k, when in where.items())
        problems.append(Problem(f"{who} {text}", facts))
    return problems


def _bad_node(parity: Parity) -> Facts:
    if (node := parity.node) is None:
        return ()
    attributes = ", ".join(f"{k}={x.replace(' ', '')}" for k, x in node["attributes"].items())
    facts = [
        ("node", parity.first_bad_node),
        ("nodes", ", ".join(parity.bad_nodes[:_MOST_NODES]) if len(parity.bad_nodes) > 1 else None),
        ("cause", parity.cause),
        ("operator", f"{node['op']} {attributes}"),
        *(("input", f"{name}: {dtype} {shape}") for name, dtype, shape in node["inputs"]),
        *(("output", f"{name}: {dtype} {shape}") for name, dtype, shape in node["outputs"]),
        ("reproducer", parity.reproducer),
        ("caution", parity.reproducer and "it holds the model's own weights and inputs"),
    ]
    return tuple((label, fact) for label, fact in facts if fact)


def notes(results: RunResults) -> list[str]:
    timed = [row for row in results.rows if row.phases]
    found = []
    if timed:
        phases = [phase for row in timed for phase in (row.phases or {}).values()]
        rounds = sorted({len(phase.samples_ms) for phase in phases})
        baselines = dict.fromkeys(phase.baseline for phase in phases if phase.baseline)
        counts = (
            " or ".join(map(str, rounds)) if len(rounds) < 3 else f"{rounds[0]} to {rounds[-1]}"
        )
        found.append(f"Medians of {counts} rounds; ± spans the 95% interval; = marks a tie.")
        if baselines:
            found.append(f"Ratio is time over that of {' or '.join(baselines)}: lower is faster.")
    if any(row.replicas > 1 for row in results.rows):
        found.append("The batch and the threads are each replica's; Samples/s is of all together.")
    if rates := [x for row in timed if row.flops and (x := row.matmul_flops_per_second)]:
        span = " to ".join(dict.fromkeys(figure(x, 1e9) for x in (min(rates), max(rates))))
        found.append(f"Peak is the device's rate on one large matrix product: {span} GFLOP/s.")
    if memories := [row.memory for row in results.rows if row.memory]:
        when = ", while running and while loading" * any(
            x.host_loading_bytes is not None for x in memories
        )
        found.append(f"Memory is the peak above the idle worker{when}.")
    searches = [row.max_batch for row in results.rows if row.max_batch]
    if limits := [search.limit_bytes for search in searches if search.limit_bytes]:
        span = " to ".join(dict.fromkeys(figure(x, 1e9) for x in (min(limits), max(limits))))
        found.append(f"Max batch is the largest seen to fit in {span} GB, to within 3%.")
    if _unverified_labels(results.rows) and not _is_partly_unverified(results.rows):
        found.append("UNVERIFIED: the parity gate was skipped.")
    saved = [x.training.checkpoint for x in results.rows if x.training and x.training.checkpoint]
    for folder in dict.fromkeys(Path(file).parent for file in saved):
        found.append(f"The trained weights are in {folder}")
    found += [f"Warning: {warning}" for warning in results.warnings]
    found += [f"Error: {error}" for error in results.errors]
    if results.interrupted:
        found.append("Interrupted: this is what had been finished.")
    return found
