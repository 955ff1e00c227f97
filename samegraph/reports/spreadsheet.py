"""Results as CSV: one line for each backend and phase."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samegraph.files.streams import write_output
from samegraph.names import printable
from samegraph.results.measures import Memory, Power, Scaling
from samegraph.results.records import Phase, Results, Row
from samegraph.results.sharing import shareable
from samegraph.stats.percentiles import SHARES
from samegraph.tables.grouping import format_values

_ROW_COLUMNS = (
    *("model", "graph", "parameters", "backend", "variant", "label", "version", "mode", "device"),
    *("batch_size", "precision", "data_format", "threads", "optimizer", "weight_decay", "seed"),
    *("status", "reason"),
)
_PHASE_COLUMNS = (
    *("phase", "median_ms", "ci_low_ms", "ci_high_ms", "baseline", "ratio", "ratio_low"),
    *("ratio_high", "rank", "tied", "samples_per_second", "batches_per_second", "derived"),
    *("rounds", "flops", "flops_per_second"),
    *(f"{name}{end}_ms" for name in SHARES for end in ("", "_low", "_high")),
)
_COURSE = ("learning_rate", "schedule", "augment", "target_accuracy", "seconds_to_target")
_SCALING = (
    *("global_batch_size", "engine", "bucket_mb", "samples_per_second_per_replica"),
    *("efficiency", "communication_ms"),
)
_STARTUP = ("import", "conversion", "first_call", "compilation")


def write_csv(runs: Sequence[Results], path: Path) -> None:
    lines, text = csv_lines(runs), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(lines[0])
    writer.writerows(line.values() for line in lines)
    write_output(path, text.getvalue())


def column_names() -> list[str]:
    blank = Row(
        model="",
        graph="",
        parameters=0,
        backend="",
        mode="",
        device="",
        batch_size=1,
        precision="",
        threads=1,
    )
    return list(csv_lines([Results(environment={}, rows=[blank])])[0])


def csv_lines(runs: Sequence[Results], is_appended: bool = False) -> list[dict[str, Any]]:
    lines = [
        {
            **{name: getattr(row, name) for name in _ROW_COLUMNS},
            "parity": row.parity.verdict,
            "first_bad_node": row.parity.first_bad_node,
            **dict.fromkeys(_PHASE_COLUMNS),
            **phase,
            **{f"{name}_seconds": row.startup_seconds.get(name) for name in _STARTUP},
            **_further_columns(row),
            **_environment_columns(results.environment, row),
            **_learning_columns(row),
            **_scaling_columns(row),
            "revision": row.revision,
            "stored_precision": row.stored_precision,
            "recorded_inputs": row.recorded_inputs,
            "input_values": format_values(row),
            "cpu_operators": " ".join(row.cpu_operators),
            "throttled_by": ", ".join(row.throttled_by),
            "appended": is_appended,
        }
        for results in map(shareable, runs)
        for row in results.rows
        for phase in _phase_columns(row) or [{}]
    ]
    return [{name: _inert(value) for name, value in line.items()} for line in lines]


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that looks like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    # Where the separator is a semicolon, a spreadsheet splits there even inside our quotes.
    parts = (f"'{x}" if x.lstrip(' "')[:1] in tuple("=+-@") else x for x in text.split(";"))
    return ";".join(parts)


def _phase_columns(row: Row) -> list[dict[str, Any]]:
    lines = [
        _measured(phase) | {"phase": name, "flops": row.flops.get(name)}
        for name, phase in (row.phases or {}).items()
    ]
    return lines + [{"phase": name, "reason": why} for name, why in row.missing_phases.items()]


def _measured(phase: Phase) -> dict[str, Any]:
    columns = {key: value for key, value in vars(phase).items() if key in _PHASE_COLUMNS}
    columns["ci_low_ms"], columns["ci_high_ms"] = phase.ci_ms or (None, None)
    columns["ratio_low"], columns["ratio_high"] = phase.ratio_ci or (None, None)
    for name in SHARES:
        if each := (phase.percentiles or {}).get(name):
            columns[f"{name}_ms"] = each.ms
            columns[f"{name}_low_ms"], columns[f"{name}_high_ms"] = each.ci_ms
    return columns | {"rounds": len(phase.samples_ms)}


def _further_columns(row: Row) -> dict[str, Any]:
    energy, scenario = row.energy, row.scenario
    powers = {name: getattr(energy, name, None) or Power() for name in ("gpu", "cpu")}
    return {
        "shapes": " ".join(f"{k}={'x'.join(map(str, x))}" for k, x in row.shapes.items()),
        "transfers": row.transfers,
        "layers": row.layers,
        "matmul_flops_per_second": row.matmul_flops_per_second,
        **vars(row.memory or Memory()),
        "max_batch": row.max_batch and row.max_batch.largest,
        **{f"{name}_watts": power.watts for name, power in powers.items()},
        **{f"{name}_joules_per_sample": power.joules_per_sample for name, power in powers.items()},
        "scenario": scenario and scenario.name,
        **{
            f"scenario_{name}": getattr(scenario, name, None) for name in ("value", "unit", "valid")
        },
    }


def _learning_columns(row: Row) -> dict[str, Any]:
    course, part = row.training, row.training or row.test
    train = course.milestones[-1].train if course and course.milestones else None
    return {
        **{name: getattr(row, name) for name in ("classes", "pretrained", "clip_norm", "dataset")},
        **{
            f"{split}_{column}": getattr(score, name, None)
            for split, score in (("test", row.test), ("train", train))
            for column, name in (("accuracy", "top1"), ("top5", "top5"), ("loss", "loss"))
        },
        "steps": course and len(course.losses),
        **{name: getattr(course, name, None) for name in _COURSE},
        **{name: getattr(part, name, None) for name in ("compute_seconds", "data_seconds")},
        **({"samples_per_second": course.samples_per_second} if course else {}),
    }


def _scaling_columns(row: Row) -> dict[str, Any]:
    each = row.scaling or Scaling(global_batch_size=row.batch_size)
    columns = {name: getattr(row, name) for name in ("replicas", "variable_update")}
    columns |= {"hosts": " ".join(row.hosts)} | {name: getattr(each, name) for name in _SCALING}
    columns["efficiency_low"], columns["efficiency_high"] = each.efficiency_ci or (None, None)
    low, high = each.communication_ci_ms or (None, None)
    return columns | {"communication_low_ms": low, "communication_high_ms": high}


def _environment_columns(environment: dict[str, Any], row: Row) -> dict[str, Any]:
    framework = environment.get("frameworks", {}).get(row.framework, {})
    return {
        **{name: environment.get(name) for name in ("date", "os", "cpu")},
        "cores": environment.get("cores", {}).get("usable"),
        "gpu": (environment.get("gpu") or {}).get("name"),
        "driver": environment.get("driver"),
        **{name: framework.get(name) for name in ("cuda", "cudnn", "blas", "python")},
        **{name: environment.get(name) for name in ("samegraph", "commit")},
    }
