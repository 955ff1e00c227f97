"""The content of a report, whatever its format: one section for each model, and the notes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samegraph.enums import PHASES, Mode, Status, Verdict
from samegraph.measurements.registry import MEASUREMENTS
from samegraph.reports.findings import findings
from samegraph.reports.program_tables import compile_time_notes, compute_table, layout_table
from samegraph.reports.scaling_tables import gpu_table, scaling_table
from samegraph.results.records import Parity, Row, RunResults
from samegraph.tables import grouping
from samegraph.tables.formatting import figure, flop_count
from samegraph.tables.grouping import Group, describe_settings
from samegraph.tables.ranks import ranked_times
from samegraph.tables.table import Table
from samegraph.workloads.registry import WORKLOADS
from samegraph.workloads.training_tables import describe_training

Facts = tuple[tuple[str, str], ...]
"""Details as (label, text) pairs."""
_MAX_NODES = 12
_QUANTISED_PROGRAM = (
    "passed node by node and in fused groups. Flipped roundings add up so much in the whole model"
    " that only the magnitude of its outputs could be checked"
)
_MOST_REASONS_SHOWN = 4
_MOST_NODES_SHOWN = 30
_MAGNITUDE_ONLY = "passed in fp32; in {}, some tensors could be checked by magnitude only, in: {}"


@dataclass(frozen=True)
class Problem:
    """A failure or caveat to show under a model's tables, with labelled details."""

    text: str
    facts: Facts


@dataclass(frozen=True)
class Section:
    """All that a report shows of one model. `facts` are the lines that describe it."""

    model: str
    facts: list[str]
    findings: list[str]
    """The results in words: a short paragraph for each mode."""
    groups: list[Group]
    tables: list[Table]
    """The tables of what the user asked to measure."""
    detail_tables: list[Table]
    """The secondary tables, which text shows only with `--details`."""
    problems: list[Problem]


def sections(results: RunResults, top: int = 15) -> list[Section]:
    """Build one section for each model. `top` is how many nodes a profile shows."""
    found = []
    for model, rows in grouping.grouped(results.rows, lambda row: row.model).items():
        groups = grouping.groups_of(rows)
        facts = _facts(rows, results.environment)
        problems = _problems(groups, results.is_sweep)
        # If the whole run is unverified, `notes` says so once instead.
        if _is_partly_unverified(results.rows) and (labels := _unverified_labels(rows)):
            problems.insert(0, Problem(f"UNVERIFIED: {', '.join(labels)}.", ()))
        details = [table for table in (layout_table(groups), compute_table(groups)) if table.lines]
        tables = _tables(groups, top)
        found.append(Section(model, facts, findings(groups), groups, tables, details, problems))
    return found


def _tables(groups: list[Group], top: int) -> list[Table]:
    tables = [table for workload in WORKLOADS.values() for table in workload.tables(groups)]
    tables += [scaling_table(groups), gpu_table(groups)]
    tables += [table for measurement in MEASUREMENTS for table in measurement.tables(groups)]
    return [
        replace(table, lines=table.lines[: 1 + top]) if table.is_limited_by_top else table
        for table in tables
        if table.lines and (top or not table.is_limited_by_top)
    ]


def _measured(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.phases or row.training or row.test]


def _unverified_labels(rows: list[Row]) -> list[str]:
    labels = (row.label for row in _measured(rows) if row.parity.verdict == Verdict.SKIPPED)
    return list(dict.fromkeys(labels))


def _is_partly_unverified(rows: list[Row]) -> bool:
    verdicts = {row.parity.verdict for row in _measured(rows)}
    return Verdict.SKIPPED in verdicts and len(verdicts) > 1


def hardware(environment: dict[str, Any]) -> str:
    """The name of the GPU, or else of the CPU."""
    return str((environment.get("gpu") or {}).get("name") or environment.get("cpu") or "unknown")


def _facts(rows: list[Row], environment: dict[str, Any]) -> list[str]:
    """The lines under a model's name: its size, the settings that rows share, and the device."""
    row = next((row for row in rows if row.mode == Mode.TRAIN), rows[-1])
    differing = grouping.varying(rows)
    shared = [name for name in grouping.settings(row) if name not in differing]
    size = [f"{row.parameters:,} parameters"] if row.parameters else []
    left_out = {"shapes", "values", "threads"} | (set() if row.seed else {"seed"})
    size.append(describe_settings(row, (name for name in shared if name not in left_out)))
    if row.scaling and {"batch_size", "replicas"} <= {*shared}:
        size.append(f"global batch {row.scaling.global_batch_size:,}")
    compute = []
    if row.layers:
        compute.append(f"{row.layers:,} {'layers' if row.layers > 1 else 'layer'} with weights")
    if (forward := row.flops.get("forward") or row.flops.get("inference")) and "shapes" in shared:
        compute.append(f"{flop_count(forward / row.batch_size)} per sample forward")
    threads = describe_settings(row, {"threads"} & {*shared})
    where = [f"{row.device} ({hardware(environment)})", threads]
    if len({row.graph for row in rows}) == 1:
        where.append(f"graph {row.graph[:19]}")
    if row.revision:
        where.append(f"revision {row.revision[:12]}")
    batch = str(row.batch_size) if "batch_size" in shared else "N"
    shapes = grouping.format_shapes(row, batch) if "shapes" in shared else ""
    inputs = [f"inputs: {shapes}"] if shapes else []
    if row.input_values and "values" in shared:
        inputs.append(f"values: {grouping.format_values(row)}")
    if row.shapes and row.loss:
        inputs.append(f"loss: {row.loss}")
    first, *rest = (", ".join(filter(None, words)) for words in (size, compute, where))
    return [first, *inputs, *filter(None, (describe_training(row), *rest))]


def _left_out(parity: Parity) -> str:
    """Say which nodes had no float64 reference, why, and how each was checked instead."""
    by_handling: dict[str, list[str]] = {}
    for name, handling in parity.left_out.items():
        by_handling.setdefault(handling, []).append(name)
    sentences = []
    for handling, names in by_handling.items():
        listed = ", ".join(names[:_MOST_NODES_SHOWN])
        if (more := len(names) - _MOST_NODES_SHOWN) > 0:
            listed += f" and {more:,} more, which --json lists"
        sentences.append(f"{handling[0].upper()}{handling[1:]}: {listed}.")
    if count := len(parity.left_out):
        nodes = "1 node has" if count == 1 else f"{count:,} nodes have"
        reasons = list(dict.fromkeys(parity.left_out_reasons.values()))
        shown = "; ".join(reasons[:_MOST_REASONS_SHOWN])
        if (more := len(reasons) - _MOST_REASONS_SHOWN) > 0:
            shown += f"; and {more:,} more"
        why = f" ({shown})" if shown else ""
        sentences.insert(0, f"passed in parts, since {nodes} no float64 reference{why}.")
    if outputs := ", ".join(parity.uncompared_outputs):
        sentences.append(f"Too random or sensitive to compare in a whole run: {outputs}.")
    return " ".join(sentences)


def _problems(groups: list[Group], is_sweep: bool) -> list[Problem]:
    """Each distinct problem once, with the rows that have it."""
    # By a problem's text and facts, and then by backend: the modes or phases in which it occurs.
    affected: dict[tuple[str, Facts], dict[str, list[str]]] = {}

    def add(row: Row, when: str, text: str, facts: Facts = ()) -> None:
        affected.setdefault((text, facts), {}).setdefault(row.label, []).append(when)

    for group in groups:
        for row in group.rows:
            when = " at ".join(filter(None, (row.mode, group.label)))
            problem = row.problem or (row.parity.detail and f"unverified: {row.parity.detail}")
            # In a sweep, running out of memory is an expected outcome, and no failure.
            if problem and not (is_sweep and row.status == Status.OUT_OF_MEMORY):
                add(row, when, problem, _bad_node(row.parity))
            # These are the parity checks in which rounding left only magnitudes to compare.
            if parts := row.parity.by_size_alone:
                text = _MAGNITUDE_ONLY.format(row.precision, ", ".join(parts))
                add(row, when, _QUANTISED_PROGRAM if row.stored_precision else text)
            if row.parity.caveat:
                add(row, when, f"passed, but {row.parity.caveat}")
            if text := _left_out(row.parity):
                add(row, when, text)
            for phase, reason in row.missing_phases.items():
                add(row, phase, f"not timed: {reason}")
            if row.training and row.training.resumed_at:
                add(row, when, f"resumed at step {row.training.resumed_at[-1]:,}")
            if row.max_batch and row.max_batch.reason:
                add(row, when, f"ended its search for the largest batch {row.max_batch.reason}")
    problems = []
    for (text, facts), where in affected.items():
        who = ", ".join(f"{k} ({', '.join(dict.fromkeys(when))})" for k, when in where.items())
        problems.append(Problem(f"{who} {text}", facts))
    return problems


def _bad_node(parity: Parity) -> Facts:
    if (node := parity.node) is None:
        return ()
    attributes = ", ".join(f"{k}={x.replace(' ', '')}" for k, x in node["attributes"].items())
    facts = [
        ("node", parity.first_bad_node),
        ("nodes", ", ".join(parity.bad_nodes[:_MAX_NODES]) if len(parity.bad_nodes) > 1 else None),
        ("cause", parity.cause),
        ("operator", f"{node['op']} {attributes}"),
        *(("input", f"{name}: {dtype} {shape}") for name, dtype, shape in node["inputs"]),
        *(("output", f"{name}: {dtype} {shape}") for name, dtype, shape in node["outputs"]),
        ("reproducer", parity.reproducer),
        ("caution", parity.reproducer and "it holds the model's own weights and inputs"),
    ]
    return tuple((label, fact) for label, fact in facts if fact)


def notes(results: RunResults, details: bool = True) -> list[str]:
    """The legend and then the cautions. `details` adds the legend of the secondary tables."""
    return legend(results, details) + cautions(results)


def legend(results: RunResults, details: bool = True) -> list[str]:
    """How to read the tables, and where weights were saved. `details` covers secondary tables."""
    timed_rows = [row for row in results.rows if row.phases]
    found = _times_legend(timed_rows) if timed_rows else []
    if any(row.replicas > 1 for row in results.rows):
        found.append("Batch size and threads are per replica; Samples/s is the total.")
    if details:
        if rates := [x for row in timed_rows if row.flops and (x := row.matmul_flops_per_second)]:
            found.append(f"Peak is measured on one large matmul: {_giga_range(rates)} GFLOP/s.")
        found += compile_time_notes(results.rows)
    if memories := [row.memory for row in results.rows if row.memory]:
        has_loading = any(memory.host_loading_bytes is not None for memory in memories)
        when = ", while running and while loading" if has_loading else ""
        found.append(f"Memory is the peak above the idle worker{when}.")
    searches = [row.max_batch for row in results.rows if row.max_batch]
    if limits := [search.limit_bytes for search in searches if search.limit_bytes]:
        gigabytes = _giga_range(limits)
        found.append(f"Max batch is the largest that fit in {gigabytes} GB, to within 3%.")
    saved = [x.training.checkpoint for x in results.rows if x.training and x.training.checkpoint]
    for folder in dict.fromkeys(Path(file).parent for file in saved):
        found.append(f"The trained weights are in {folder}")
    return found


def _times_legend(rows: list[Row]) -> list[str]:
    phases = [phase for row in rows for phase in (row.phases or {}).values()]
    counts = [len(phase.samples_ms) for phase in phases]
    rounds = " to ".join(dict.fromkeys(f"{count:,}" for count in (min(counts), max(counts))))
    medians = f"Times are medians of {rounds} {'round' if rounds == '1' else 'rounds'}"
    if any(phase.ci_ms for phase in phases):
        medians += ", with 95% confidence intervals"
    found = [f"{medians}."]
    if tie := _first_tie(rows):
        found.append(f"A rank such as {tie} is a tie: the backend may be in any of those places.")
    if baselines := dict.fromkeys(phase.baseline for phase in phases if phase.baseline):
        found.append(f"Ratio is time relative to {' or '.join(baselines)}: lower is faster.")
    return found


def _first_tie(rows: list[Row]) -> str | None:
    """The first rank in the tables that is a range."""
    models = grouping.grouped(rows, lambda row: row.model).values()
    groups = (group for same in models for group in grouping.groups_of(same))
    times = (
        x for group in groups for name in PHASES[group.mode] for x in ranked_times(group, name)
    )
    return next((each.rank for each in times if each.best_rank < each.worst_rank), None)


def cautions(results: RunResults) -> list[str]:
    """What a reader must not miss about the whole run, such as its warnings and errors."""
    found = []
    if _unverified_labels(results.rows) and not _is_partly_unverified(results.rows):
        found.append("UNVERIFIED: the parity gate was skipped.")
    found += [f"Warning: {warning}" for warning in results.warnings]
    found += [f"Error: {error}" for error in results.errors]
    if results.interrupted:
        found.append("Interrupted: these results are partial.")
    return found


def _giga_range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(figure(x, 1e9) for x in (min(values), max(values))))
