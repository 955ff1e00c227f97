"""Writes results as CSV, with one line for each backend and phase."""

import csv
import io
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, cast

from samegraph.config.settings import Use, settings_in
from samegraph.files.streams import write_output
from samegraph.measurements.registry import MEASUREMENTS
from samegraph.names import printable
from samegraph.results.measures import Scaling
from samegraph.results.records import Phase, Row, RunResults
from samegraph.results.sharing import shareable
from samegraph.stats.percentiles import QUANTILES
from samegraph.tables.grouping import format_values

# Keep these columns in this order and add new ones after them, since programs may read them by
# position.
_FIRST_COLUMNS = """
    model graph parameters backend variant label version mode device batch_size precision
    data_format threads optimizer weight_decay seed status reason parity first_bad_node
    phase median_ms ci_low_ms ci_high_ms baseline ratio ratio_low ratio_high rank tied
    samples_per_second batches_per_second derived rounds flops flops_per_second
    p50_ms p50_low_ms p50_high_ms p90_ms p90_low_ms p90_high_ms p95_ms p95_low_ms p95_high_ms p99_ms
    p99_low_ms p99_high_ms
    import_seconds conversion_seconds first_call_seconds compilation_seconds shapes transfers layers
    matmul_flops_per_second
    host_bytes host_loading_bytes idle_bytes allocator_bytes card_bytes max_batch gpu_watts
    cpu_watts gpu_joules_per_sample cpu_joules_per_sample scenario scenario_value scenario_unit
    scenario_valid
    date os cpu cores gpu driver cuda cudnn blas python samegraph commit
    classes pretrained clip_norm dataset test_accuracy test_top5 test_loss train_accuracy train_top5
    train_loss steps learning_rate schedule augment target_accuracy seconds_to_target
    compute_seconds data_seconds
    replicas variable_update hosts global_batch_size engine bucket_mb samples_per_second_per_replica
    efficiency communication_ms efficiency_low efficiency_high communication_low_ms
    communication_high_ms
    revision stored_precision recorded_inputs input_values cpu_operators throttled_by appended
    engine_options worst_rank started_alone prompt_tokens new_tokens tokens_per_second
""".split()  # noqa: SIM905
_ROW_FIELDS = """
    model graph parameters backend variant label version mode status reason layers classes dataset
    matmul_flops_per_second variable_update revision stored_precision recorded_inputs started_alone
""".split()  # noqa: SIM905
_ENVIRONMENT = ("date", "os", "cpu", "driver", "samegraph", "commit")
_STARTUP = ("import", "conversion", "first_call", "compilation")


def write_csv(runs: Sequence[RunResults], path: Path) -> None:
    """Write the runs as a new CSV file."""
    lines = csv_lines(runs)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(lines[0])
    writer.writerows(line.values() for line in lines)
    write_output(path, text.getvalue())


def column_names() -> list[str]:
    """The header of a CSV file."""
    # Format a blank row, since measurements and settings may add to `_FIRST_COLUMNS`.
    required = [x.name for x in fields(Row) if x.default is x.default_factory is MISSING]
    blank = Row(**dict.fromkeys(required, cast(Any, None)))
    return list(_line({}, blank))


def csv_lines(runs: Sequence[RunResults], is_appended: bool = False) -> list[dict[str, Any]]:
    """One line for each row and phase, by column. A row without phases has one line.

    `is_appended` fills the column `appended`, which stops `--csv` from replacing a file that
    `--csv-file` has built up.
    """
    lines = [
        _line(results.environment, row) | phase | {"appended": is_appended}
        for results in map(shareable, runs)
        for row in results.rows
        for phase in _phase_columns(row) or [{}]
    ]
    return [{name: _formula_escaped(value) for name, value in line.items()} for line in lines]


def _line(environment: dict[str, Any], row: Row) -> dict[str, Any]:
    return {
        **dict.fromkeys(_FIRST_COLUMNS),
        **{name: getattr(row, name) for name in _ROW_FIELDS + settings_in(Use.CSV)},
        "parity": row.parity.verdict,
        "first_bad_node": row.parity.first_bad_node,
        "shapes": " ".join(f"{k}={'x'.join(map(str, x))}" for k, x in row.shapes.items()),
        "engine_options": " ".join(f"{name}={x}" for name, x in row.engine_options.items()),
        "input_values": format_values(row),
        "cpu_operators": " ".join(row.cpu_operators),
        "throttled_by": ", ".join(row.throttled_by),
        **{f"{name}_seconds": row.startup_seconds.get(name) for name in _STARTUP},
        **{name: x for each in MEASUREMENTS for name, x in each.columns(row).items()},
        **_environment_columns(environment, row),
        **_training_columns(row),
        **_scaling_columns(row),
    }


def _formula_escaped(value: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    # Escape each part between semicolons: a spreadsheet may split there, even inside our quotes.
    parts = (f"'{x}" if x.lstrip(' "')[:1] in tuple("=+-@") else x for x in text.split(";"))
    return ";".join(parts)


def _phase_columns(row: Row) -> list[dict[str, Any]]:
    lines = [
        _timing_columns(phase) | {"phase": name, "flops": row.flops.get(name)}
        for name, phase in (row.phases or {}).items()
    ]
    return lines + [{"phase": name, "reason": why} for name, why in row.missing_phases.items()]


def _fields_with_columns(record: object) -> dict[str, Any]:
    """Those of a record's fields that have a column of the same name."""
    return {name: value for name, value in vars(record).items() if name in _FIRST_COLUMNS}


def _timing_columns(phase: Phase) -> dict[str, Any]:
    columns = _fields_with_columns(phase)
    columns["ci_low_ms"], columns["ci_high_ms"] = phase.ci_ms or (None, None)
    columns["ratio_low"], columns["ratio_high"] = phase.ratio_ci or (None, None)
    for name in QUANTILES:
        if each := (phase.percentiles or {}).get(name):
            columns[f"{name}_ms"] = each.ms
            columns[f"{name}_low_ms"], columns[f"{name}_high_ms"] = each.ci_ms
    return columns | {"rounds": len(phase.samples_ms)}


def _training_columns(row: Row) -> dict[str, Any]:
    training = row.training
    timed = training or row.test
    # `milestones` has the scores at each evaluation, so this is the final training score.
    train = training.milestones[-1].train if training and training.milestones else None
    return {
        **{
            f"{split}_{column}": getattr(score, name, None)
            for split, score in (("test", row.test), ("train", train))
            for column, name in (("accuracy", "top1"), ("top5", "top5"), ("loss", "loss"))
        },
        "steps": training and len(training.losses),
        **(_fields_with_columns(timed) if timed else {}),
    }


def _scaling_columns(row: Row) -> dict[str, Any]:
    each = row.scaling or Scaling(global_batch_size=row.batch_size)
    columns = {"hosts": " ".join(row.hosts)} | _fields_with_columns(each)
    columns["efficiency_low"], columns["efficiency_high"] = each.efficiency_ci or (None, None)
    low, high = each.communication_ci_ms or (None, None)
    return columns | {"communication_low_ms": low, "communication_high_ms": high}


def _environment_columns(environment: dict[str, Any], row: Row) -> dict[str, Any]:
    framework = environment.get("frameworks", {}).get(row.framework, {})
    return {
        **{name: environment.get(name) for name in _ENVIRONMENT},
        "cores": environment.get("cores", {}).get("usable"),
        "gpu": (environment.get("gpu") or {}).get("name"),
        **{name: framework.get(name) for name in ("cuda", "cudnn", "blas", "python")},
    }
