"""Results as JSON, written and read again."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.decoding import decoded
from samegraph.files.streams import write_output
from samegraph.files.text import check_format, read_text
from samegraph.results.records import FORMAT, Phase, Results, Row
from samegraph.results.sharing import shareable

_MODES, _VERDICTS = ("infer", "train"), ("pass", "fail", "inconclusive", "skipped")
_ENVIRONMENT = {
    "cores": dict[str, int | None],
    "gpu": dict[str, Any] | None,
    "memory_bytes": int,
    "variables": dict[str, str],
    "frameworks": dict[str, dict[str, Any]],
}


@dataclass(kw_only=True)
class _File:
    format: int
    environment: dict[str, Any]
    interrupted: bool = False
    is_sweep: bool = False
    runs: int = 1
    cells: dict[str, dict[str, Any]] = field(default_factory=dict)
    finished_cells: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    results: list[Row]


def write_json(results: Results, path: Path) -> None:
    results = shareable(results)
    shared = {name: x for name, x in vars(results).items() if name not in ("rows", "host_names")}
    file = _File(format=FORMAT, results=results.rows, **shared)
    write_output(path, json.dumps(file, default=_plain, allow_nan=False) + "\n")


def _plain(record: Any) -> dict[str, Any]:
    return {key: x for key, x in vars(record).items() if key != "phases" or x is not None}


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read a file that `--json` wrote. Raises `ValueError`, with the cause, for any other.

    A later release may add keys without raising the format, so those only get a warning.
    """
    results, unknown = read_results(Path(path))
    if unknown:
        listed = ", ".join(map(repr, unknown[:10]))
        results.warnings.append(f"{Path(path).name} has keys that were not understood: {listed}.")
    return results


def read_results(path: Path) -> tuple[Results, list[str]]:
    """With the keys that were not understood."""
    text = read_text(path)
    try:
        plain = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from error
    plain = {key.lower(): x for key, x in plain.items()} if isinstance(plain, dict) else {}
    if "format" not in plain:
        raise UsageError(f"{path} is not a samegraph results file: it has no 'format'")
    check_format(str(path), plain["format"], FORMAT)
    unknown: list[str] = []
    try:
        file = vars(decoded(_File, plain, "file", unknown))
        environment = file["environment"] = _lowered(file["environment"])
        for name in _ENVIRONMENT.keys() & environment.keys():
            decoded(_ENVIRONMENT[name], environment[name], f"file.environment.{name}", unknown)
        for index, row in enumerate(file["results"]):
            _settle(row, f"file.results[{index}]")
    except UsageError as error:
        raise UsageError(f"{path}: {str(error).removeprefix('file.')}") from error
    del file["format"]
    return Results(rows=file.pop("results"), **file), list(dict.fromkeys(unknown))


def _lowered(plain: Any) -> Any:
    """Every key but the names of environment variables."""
    if not isinstance(plain, dict):
        return plain
    return {k.lower(): x if k.lower() == "variables" else _lowered(x) for k, x in plain.items()}


def _settle(row: Row, where: str) -> None:
    """Bring the names that are ours into lower case, and refuse what no run could have given."""
    for name in ("backend", "variant", "framework", "mode", "device", "precision", "optimizer"):
        setattr(row, name, (value := getattr(row, name)) and value.lower())
    row.variable_update = row.variable_update and row.variable_update.lower()
    row.status, row.parity.verdict = row.status.lower(), row.parity.verdict.lower()
    row.label = row.label or row.backend
    row.flops, row.startup_seconds = _lowered(row.flops), _lowered(row.startup_seconds)
    row.missing_phases, row.parity.margins = (
        _lowered(row.missing_phases),
        _lowered(row.parity.margins),
    )
    _expand_home(row)
    if row.phases is not None:
        row.phases = _lowered(row.phases)
    faults = {
        f"mode is {row.mode!r}": row.mode not in _MODES,
        f"parity.verdict is {row.parity.verdict!r}": row.parity.verdict not in _VERDICTS,
        "batch_size must be above zero": row.batch_size < 1,
        "replicas must be above zero": row.replicas < 1,
        "scaling has a time of zero, or a broken interval": not _has_sound_scaling(row),
        "test or training has an accuracy outside 0 to 1, or no samples": not _has_sound_scores(
            row
        ),
        "yardstick_ms must be above zero": min(row.yardstick_ms, default=1) <= 0,
        "parity.margins need an error and what is allowed": any(
            not {"error", "allowed"} <= set(margin) for margin in row.parity.margins.values()
        ),
    }
    for name, phase in (row.phases or {}).items():
        phase.percentiles = _lowered(phase.percentiles)
        faults[f"phases.{name} has a time of zero, or a broken interval"] = not _is_sound(phase)
    for fault in (fault for fault, is_there in faults.items() if is_there):
        raise UsageError(f"{where}.{fault}")
    if (node := row.parity.node) is not None:
        node = row.parity.node = {key.lower(): value for key, value in node.items()}
        described = {"op": str, "attributes": dict[str, str], "inputs": list[list[str]]}
        for key, kind in (described | {"outputs": list[list[str]]}).items():
            decoded(kind, node.get(key), f"{where}.parity.node.{key}", [])
        if any(len(tensor) != 3 for tensor in node["inputs"] + node["outputs"]):
            raise UsageError(f"{where}.parity.node must give each tensor's name, type and shape")


def _expand_home(row: Row) -> None:
    """Make the paths that were stored with `~` usable again."""
    if row.parity.reproducer:
        row.parity.reproducer = str(expanded(row.parity.reproducer))
    if row.training and row.training.checkpoint:
        row.training.checkpoint = str(expanded(row.training.checkpoint))
    if row.scenario and row.scenario.logs:
        row.scenario.logs = str(expanded(row.scenario.logs))


def _has_sound_scores(row: Row) -> bool:
    milestones = row.training.milestones if row.training else []
    scores = [row.test, *(score for each in milestones for score in (each.train, each.test))]
    return all(x.samples > 0 and 0 <= x.top1 <= 1 for x in scores if x)


def _has_sound_scaling(row: Row) -> bool:
    if not (each := row.scaling):
        return True
    intervals = (x for x in (each.efficiency_ci, each.communication_ci_ms) if x is not None)
    times = (x for x in (each.one_replica_ms, each.independent_ms) if x is not None)
    return all(len(interval) == 2 for interval in intervals) and all(ms > 0 for ms in times)


def _is_sound(phase: Phase) -> bool:
    percentiles = [each for each in (phase.percentiles or {}).values() if each]
    intervals = [x for x in (phase.ci_ms, phase.ratio_ci) if x is not None]
    intervals += [[each.ms if x is None else x for x in each.ci_ms] for each in percentiles]
    values = [phase.median_ms, phase.samples_per_second, 1 if phase.ratio is None else phase.ratio]
    lists = [values + [each.ms for each in percentiles], *intervals, *phase.samples_ms]
    has_ends = all(len(interval) == 2 for interval in intervals)
    return bool(phase.samples_ms) and has_ends and all(x and min(x) > 0 for x in lists)
