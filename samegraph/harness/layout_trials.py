"""Remembers which of a backend's layouts was faster, so that they are raced once."""

import json
from pathlib import Path

from samegraph.cache import cache_folder, fingerprint, write_atomically
from samegraph.devices import cpu_name


def trial_file(*depends_on: object) -> Path:
    # A cache may be shared by machines, and the winner depends on the processor.
    return cache_folder("layouts") / f"{fingerprint(cpu_name(), *depends_on)}.json"


def recall_trial(file: Path, formats: list[str]) -> dict[str, float]:
    """Milliseconds by layout, or nothing."""
    try:
        times = json.loads(file.read_text(encoding="utf-8"))
        return {name: float(times[name]) for name in formats}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def remember_trial(file: Path, times: dict[str, float]) -> None:
    write_atomically(file, json.dumps(times))
