"""Lists the user's files that a run reads, so that they are hashed and never overwritten."""

from contextlib import suppress
from functools import cache
from mmap import ACCESS_READ, mmap
from pathlib import Path

from samegraph.config.identity import files_hash
from samegraph.run_config import RunConfig


def files_read(config: RunConfig, with_external_data: bool = True) -> dict[str, list[Path]]:
    """The user's files that the options name, keyed by their role in the run.

    `with_external_data` adds the separate files in which an ONNX model may keep its weights.
    """
    model = Path(config.model.location) if config.model.kind in ("onnx", "python") else None
    files = {
        "the model's file": [model] if model else [],
        "--against": [config.against] if config.against else [],
        "--inputs": _recording(config.inputs),
        "--expect": _recording(config.expect),
        "--checkpoint": [config.checkpoint] if config.checkpoint else [],
    }
    if with_external_data and model and config.model.kind == "onnx":
        files["the model's file"] += external_data(model)
    if with_external_data and config.against:
        files["--against"] += external_data(config.against)
    return files


def _recording(path: Path | None) -> list[Path]:
    """The files of `--inputs` or `--expect`: one file, or the tensors in an ONNX test folder."""
    if path and path.is_dir():
        folders = [path, *sorted(path.glob("test_data_set_*"))]
        return [file for folder in folders for file in sorted(folder.glob("*put_*.pb"))] or [path]
    return [path] if path else []


def external_data(model: Path) -> list[Path]:
    """The files that hold an ONNX model's external weights. Empty if it cannot be read."""
    with suppress(OSError, ValueError):
        return [model.parent / name for name in _external_names(model, files_hash([model]))]
    return []


@cache
def _external_names(model: Path, file_hash: str) -> list[str]:
    """Parse the model for its external files' names. `file_hash`, its hash, only keys the cache."""
    if not model.is_file():
        return []
    # Parsing is slow, and a model names each external file under the key `location`.
    with model.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
        if content.find(b"location") < 0:
            return []
    from samegraph.onnx_io.file import external_locations  # slow to import

    return external_locations(model)
