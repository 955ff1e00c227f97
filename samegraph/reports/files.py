"""Results as JSON, which can be loaded again, and as CSV."""

import csv
import io
import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from samegraph.cache import write_atomically
from samegraph.errors import UsageError
from samegraph.results import FORMAT, Parity, Phase, Results, Row

_Record = TypeVar("_Record", Parity, Phase, Row)

_ROW_COLUMNS = (
    *("model", "graph", "parameters", "backend", "variant", "label", "version", "mode", "device"),
    *("batch_size", "precision", "data_format", "threads", "optimizer", "weight_decay", "seed"),
    *("status", "reason"),
)
_PHASE_COLUMNS = (
    *("phase", "median_ms", "ci_low_ms", "ci_high_ms", "baseline", "ratio", "ratio_low"),
    *(
        "ratio_high",
        "rank",
        "tied",
        "samples_per_second",
        "batches_per_second",
        "derived",
        "rounds",
    ),
)
_STARTUP = ("import", "conversion", "first_call")


def write_json(results: Results, path: Path) -> None:
    rows = [asdict(row) for row in results.rows]
    plain = {
        "format": FORMAT,
        "environment": results.environment,
        "interrupted": results.interrupted,
        "warnings": results.warnings,
        "results": [
            {key: value for key, value in row.items() if key != "phases" or value is not None}
            for row in rows
        ],
    }
    write_atomically(path, json.dumps(plain, allow_nan=False) + "\n")


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read a file that `--json` wrote. Raises `ValueError`, with the cause, for any other."""
    try:
        plain = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}") from error
    if not isinstance(plain, dict) or "format" not in plain:
        raise UsageError(f"{path} is not a samegraph results file: it has no 'format'")
    if plain["format"] != FORMAT:
        raise UsageError(
            f"{path} has format {plain['format']!r}, and this samegraph reads format {FORMAT}"
        )
    try:
        return Results(
            environment=plain["environment"],
            rows=[_row(row) for row in plain["results"]],
            warnings=plain.get("warnings", []),
            interrupted=plain.get("interrupted", False),
        )
    except KeyError as error:
        raise UsageError(f"{path} lacks the key {error}") from error
    except (TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a valid results file: {error}") from error


def _row(plain: dict[str, Any]) -> Row:
    row = _known_fields(Row, plain)
    row.label = row.label or row.backend
    row.parity = _known_fields(Parity, plain["parity"])
    if row.phases is not None:
        row.phases = {name: _known_fields(Phase, phase) for name, phase in plain["phases"].items()}
    return row


def _known_fields(kind: type[_Record], plain: dict[str, Any]) -> _Record:
    """A later release may add fields without raising the format."""
    names = {field.name for field in fields(kind)}
    return kind(**{key: value for key, value in plain.items() if key in names})


def write_csv(results: Results, path: Path) -> None:
    lines = [
        {
            **{name: getattr(row, name) for name in _ROW_COLUMNS},
            "parity": row.parity.verdict,
            "first_bad_node": row.parity.first_bad_node,
            **dict.fromkeys(_PHASE_COLUMNS),
            **phase,
            **{f"{name}_seconds": row.startup_seconds.get(name) for name in _STARTUP},
            **_environment_columns(results.environment, row),
        }
        for row in results.rows
        for phase in _phase_columns(row) or [{}]
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(lines[0]))
    writer.writeheader()
    writer.writerows(lines)
    write_atomically(path, text.getvalue())


def _phase_columns(row: Row) -> list[dict[str, Any]]:
    lines = []
    for name, phase in (row.phases or {}).items():
        columns = {key: value for key, value in vars(phase).items() if key in _PHASE_COLUMNS}
        columns["ci_low_ms"], columns["ci_high_ms"] = phase.ci_ms or (None, None)
        columns["ratio_low"], columns["ratio_high"] = phase.ratio_ci or (None, None)
        lines.append(columns | {"phase": name, "rounds": len(phase.samples_ms)})
    return lines + [{"phase": name, "reason": why} for name, why in row.missing_phases.items()]


def _environment_columns(environment: dict[str, Any], row: Row) -> dict[str, Any]:
    framework = environment["frameworks"].get(row.framework, {})
    return {
        **{name: environment[name] for name in ("date", "os", "cpu")},
        "cores": environment["cores"]["usable"],
        "gpu": environment["gpu"] and environment["gpu"]["name"],
        "driver": environment["driver"],
        **{name: framework.get(name) for name in ("cuda", "cudnn", "blas", "python")},
        **{name: environment[name] for name in ("samegraph", "commit")},
    }
