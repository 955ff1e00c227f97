"""Caches a program's pass of the gate and its layouts' times, under a key of all it depends on."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samegraph.config.identity import Identity, key_of
from samegraph.enums import Verdict
from samegraph.files.cache import cache_folder, write_atomically
from samegraph.files.decoding import decode
from samegraph.results.records import Parity


def cache_file(kind: str, program: Identity) -> Path:
    """The file for this program, among the cached `verdicts` or `layouts`."""
    return cache_folder(kind) / f"{key_of(program)}.json"


def cached_verdict(file: Path) -> Parity | None:
    """The pass in this file, if there is one."""
    parity: Parity | None = _read(Parity, file)
    return replace(parity, cached=True) if parity else None


def cache_verdict(file: Path, parity: Parity) -> None:
    """Store a pass. Any other verdict deletes an earlier pass."""
    if parity.verdict == Verdict.PASS:
        write_atomically(file, json.dumps(asdict(parity)))
    else:
        file.unlink(missing_ok=True)


def cached_layout_times(file: Path, layouts: list[str]) -> dict[str, float]:
    """Milliseconds by layout, or nothing unless the file has them all."""
    times = _read(dict[str, float], file) or {}
    return {name: times[name] for name in layouts} if times.keys() >= set(layouts) else {}


def _read(kind: Any, file: Path) -> Any:
    try:
        return decode(kind, json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None
