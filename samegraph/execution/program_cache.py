"""Caches passed parity checks and layout timings, keyed by all that the program depends on."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samegraph.config.identity import Identity, key_of
from samegraph.enums import Verdict
from samegraph.files.cache import cache_folder, cached_file_digest, fingerprint, write_atomically
from samegraph.files.decoding import decode
from samegraph.results.records import Parity


def cache_file(kind: str, program: Identity) -> Path:
    """The file for this program, among the cached `verdicts` or `layouts`."""
    return cache_folder(kind) / f"{fingerprint(program['file'])}-{key_of(program)}.json"


def has_cached_verdicts(file: Path) -> bool:
    """Whether any backend has a cached verdict on this ONNX file, with any settings."""
    prefix = fingerprint(cached_file_digest(file)) if file.is_file() else None
    return any(cache_folder("verdicts").glob(f"{prefix}-*"))


def cached_verdict(file: Path) -> Parity | None:
    """The passing verdict that this file caches, if any."""
    parity: Parity | None = _read(Parity, file)
    return replace(parity, cached=True) if parity else None


def cache_verdict(file: Path, parity: Parity) -> None:
    """Cache a passing verdict. Any other verdict deletes the cached one."""
    if parity.verdict == Verdict.PASS:
        write_atomically(file, json.dumps(asdict(parity)))
    else:
        file.unlink(missing_ok=True)


def cached_layout_times(file: Path, layouts: list[str]) -> dict[str, float]:
    """The cached milliseconds by layout, or {} unless the file has every one of these layouts."""
    times = _read(dict[str, float], file) or {}
    return {name: times[name] for name in layouts} if times.keys() >= set(layouts) else {}


def _read(kind: Any, file: Path) -> Any:
    try:
        return decode(kind, json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None
