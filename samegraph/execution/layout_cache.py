"""Remembers which of a backend's layouts was faster, so that they are raced once."""

import json
from pathlib import Path

from samegraph.config.identity import Identity, key_of
from samegraph.files.cache import cache_folder, write_atomically


def trial_file(program: Identity) -> Path:
    return cache_folder("layouts") / f"{key_of(program)}.json"


def recall_trial(file: Path, formats: list[str]) -> dict[str, float]:
    """Milliseconds by layout, or nothing."""
    try:
        times = json.loads(file.read_text(encoding="utf-8"))
        return {name: float(times[name]) for name in formats}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def remember_trial(file: Path, times: dict[str, float]) -> None:
    write_atomically(file, json.dumps(times))
