"""Writes results as JSON, and reads and validates such files."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samegraph.config.settings import values_for
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.decoding import decode, unknown_keys
from samegraph.files.streams import write_output
from samegraph.files.text import check_format, read_text
from samegraph.results.records import FORMAT, Phase, Row, RunHeader, RunResults
from samegraph.results.sharing import shareable

# The types to validate, for those keys of `environment` that reports depend on.
_ENVIRONMENT: dict[str, Any] = {
    "cores": dict[str, int | None],
    "gpu": dict[str, Any] | None,
    "memory_bytes": int,
    "variables": dict[str, str],
    "frameworks": dict[str, dict[str, Any]],
}
# Letter case is ignored in a file, except under these keys, which hold users' own names.
_CASE_SENSITIVE = ["cells", "variables", "shapes", "input_values", "node_shares", "attributes"]
_CASE_SENSITIVE += ["outputs", "memory_bytes"]
_CASELESS_VALUES = ["backend", "variant", "framework", "mode", "device", "precision", "optimizer"]
_CASELESS_VALUES += ["variable_update", "status", "verdict"]
_Tensor = tuple[str, str, str]  # its name, dtype and shape


@dataclass
class _BadNode:
    op: str
    attributes: dict[str, str]
    inputs: list[_Tensor]
    outputs: list[_Tensor]


@dataclass(kw_only=True)
class _File(RunHeader):
    format: int
    results: list[Row]


def write_json(results: RunResults, path: Path) -> None:
    """Write the results in the current format, without private paths or host names."""
    results = shareable(results)
    header = {name: x for name, x in vars(results).items() if name not in ("rows", "host_names")}
    for name in ("comparison", "bisect"):
        if header[name] is None:
            del header[name]
    file = {"format": FORMAT, **header, "results": results.rows}
    write_output(path, json.dumps(file, default=_plain, allow_nan=False) + "\n")


def _plain(record: Any) -> dict[str, Any]:
    """A record's fields, for JSON. A row in which nothing was to be timed has no `phases` key."""
    return {key: x for key, x in vars(record).items() if key != "phases" or x is not None}


def load_results_file(path: str | os.PathLike[str]) -> RunResults:
    """Read a file that `--json` wrote. Raises `ValueError`, with the cause, for any other file.

    Unknown keys only get a warning, since a later release may add keys and keep the format number.
    """
    results, unknown = read_results(Path(path))
    if unknown:
        listed = ", ".join(map(repr, unknown[:10]))
        results.warnings.append(f"{Path(path).name} has keys that were not understood: {listed}.")
    return results


def read_results(path: Path) -> tuple[RunResults, list[str]]:
    """Read a results file. Also returns the keys in it that were not understood."""
    text = read_text(path)
    try:
        plain = _lower_case(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from error
    if not isinstance(plain, dict) or "format" not in plain:
        raise UsageError(f"{path} is not a samegraph results file: it has no 'format'")
    check_format(str(path), plain["format"], FORMAT)
    file = _decode_at(str(path), _File, plain)
    for name in _ENVIRONMENT.keys() & file.environment.keys():
        where = f"{path}: environment.{name}"
        file.environment[name] = _decode_at(where, _ENVIRONMENT[name], file.environment[name])
    for index, row in enumerate(file.results):
        where = f"{path}: results[{index}]"
        if row.parity.node is not None:
            _decode_at(f"{where}.parity.node", _BadNode, row.parity.node)  # only validates it
        if problem := _impossible_value(row):
            raise UsageError(f"{where}.{problem}")
        row.label = row.label or row.backend
        _expand_home(row)
    results = RunResults(rows=file.results, **values_for(RunResults, vars(file)))
    return results, list(dict.fromkeys(unknown_keys(plain, file)))


def _decode_at(where: str, kind: Any, plain: Any) -> Any:
    try:
        return decode(kind, plain)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error


def _lower_case(plain: Any, key: str = "", in_row: bool = False) -> Any:
    """A copy with lower-case keys, and with a row's `_CASELESS_VALUES` in lower case too."""
    if isinstance(plain, dict) and key not in _CASE_SENSITIVE:
        return {k.lower(): _lower_case(x, k.lower(), in_row) for k, x in plain.items()}
    if isinstance(plain, list) and plain and isinstance(plain[0], dict):
        return [_lower_case(item, in_row=in_row or key == "results") for item in plain]
    return plain.lower() if isinstance(plain, str) and in_row and key in _CASELESS_VALUES else plain


def _impossible_value(row: Row) -> str | None:
    """Describe the first value that has the right type, but that no run could have given."""
    has_margins = all({"error", "allowed"} <= set(each) for each in row.parity.margins.values())
    is_valid = {
        "batch_size must be above zero": row.batch_size > 0,
        "replicas must be above zero": row.replicas > 0,
        "scaling has a time of zero, or a broken interval": _has_valid_scaling(row),
        "test or training has an accuracy outside 0 to 1, or no samples": _has_valid_scores(row),
        # These are the times of the drift probe, fixed work that `compare` divides by.
        "yardstick_ms must be above zero": min(row.yardstick_ms, default=1) > 0,
        "parity.margins need an error and what is allowed": has_margins,
    }
    for name, phase in (row.phases or {}).items():
        is_valid[f"phases.{name} has a time of zero, or a broken interval"] = _is_valid_phase(phase)
    return next((problem for problem in is_valid if not is_valid[problem]), None)


def _expand_home(row: Row) -> None:
    """Make the paths that were stored with `~` usable again."""
    if row.parity.reproducer:
        row.parity.reproducer = str(expanded(row.parity.reproducer))
    if row.training and row.training.checkpoint:
        row.training.checkpoint = str(expanded(row.training.checkpoint))
    if row.scenario and row.scenario.logs:
        row.scenario.logs = str(expanded(row.scenario.logs))


def _has_valid_scores(row: Row) -> bool:
    """Whether the final score and those at each evaluation (`milestones`) are possible."""
    eval_points = row.training.milestones if row.training else []
    scores = [row.test, *(score for each in eval_points for score in (each.train, each.test))]
    return all(x.samples > 0 and 0 <= x.top1 <= 1 for x in scores if x)


def _has_valid_scaling(row: Row) -> bool:
    if not (each := row.scaling):
        return True
    intervals = (x for x in (each.efficiency_ci, each.communication_ci_ms) if x is not None)
    times = (x for x in (each.one_replica_ms, each.independent_ms) if x is not None)
    return all(len(interval) == 2 for interval in intervals) and all(ms > 0 for ms in times)


def _is_valid_phase(phase: Phase) -> bool:
    percentiles = [each for each in (phase.percentiles or {}).values() if each]
    intervals = [x for x in (phase.ci_ms, phase.ratio_ci) if x is not None]
    intervals += [[each.ms if x is None else x for x in each.ci_ms] for each in percentiles]
    values = [phase.median_ms, phase.samples_per_second, 1 if phase.ratio is None else phase.ratio]
    lists = [values + [each.ms for each in percentiles], *intervals, *phase.samples_ms]
    has_ends = all(len(interval) == 2 for interval in intervals)
    return bool(phase.samples_ms) and has_ends and all(x and min(x) > 0 for x in lists)
