"""Remembers passes, for as long as nothing that they depend on changes."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from samegraph.config.identity import Identity, key_of
from samegraph.files.cache import cache_folder, write_atomically
from samegraph.results.records import Parity


def verdict_file(program: Identity) -> Path:
    return cache_folder("verdicts") / f"{key_of(program)}.json"


def recall(file: Path) -> Parity | None:
    try:
        return replace(Parity(**json.loads(file.read_text(encoding="utf-8"))), cached=True)
    except (OSError, ValueError, TypeError):
        return None


def remember(file: Path, parity: Parity) -> None:
    if parity.verdict == "pass":
        write_atomically(file, json.dumps(asdict(parity)))
    else:
        file.unlink(missing_ok=True)
