"""Identities, which decide whether two runs are the same.

An identity maps names that users know, such as `--seed` or `model file`, to plain JSON values:
options as they were resolved, and hashes of the contents that were read. Resuming, checkpoints and
the caches all compare or hash these. Names and values are stored, so a change needs a migration.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samegraph.files.cache import cached_file_digest, fingerprint
from samegraph.privacy import without_home

Identity = dict[str, Any]
_HASH = "sha256:"


def key_of(identity: Identity) -> str:
    """A short hash of an identity, for use as a key or a file name."""
    return fingerprint(identity)


def differences(stored: Identity, current: Identity) -> list[str]:
    """Describe what has changed. A name that either identity lacks is not compared."""
    found = []
    for name in (name for name in current if name in stored):
        old, new = _comparable(stored[name]), _comparable(current[name])
        if old == new:
            continue
        if any(isinstance(x, str) and x.startswith(_HASH) for x in (old, new)):
            found.append(f"other contents of {name}")
        elif isinstance(old, dict) and isinstance(new, dict):
            # Within a nested dict, a key that one side lacks does count: it is compared as None.
            keys = dict.fromkeys([*old, *new])
            found += differences(keys | old, keys | new)
        else:
            found.append(f"{name} {_format_value(old)}, not {_format_value(new)}")
    return found


def _comparable(value: Any) -> Any:
    """The value as it would be after a round trip through a file."""
    return json.loads(without_home(json.dumps(value, ensure_ascii=False)))


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_value, value)) or "unset"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)


def hash_of(*parts: object) -> str:
    """Hash these values. `differences` reports such a hash as changed, and does not print it."""
    return f"{_HASH}{fingerprint(*parts)}"


def files_hash(files: Iterable[Path]) -> str:
    """Hash these files' contents, regardless of their paths."""
    digests: list[str | None] = []
    for file in files:
        try:
            digests.append(cached_file_digest(file) if file.is_file() else None)
        # Hash an unreadable file as None. The code that reads it will report the error.
        except OSError:
            digests.append(None)
    return hash_of(digests)


def of_machine(environment: dict[str, Any]) -> Identity:
    """The hardware and its tuning, from the `environment` of results."""
    identity = {
        "CPU": environment.get("cpu"),
        "cores": environment.get("cores", {}).get("usable"),
        "GiB of memory": round(environment.get("memory_bytes", 0) / 2**30),
        "GPU": (environment.get("gpu") or {}).get("name"),
    }
    optional = {"instruction sets": "instruction_sets", "variables": "variables"}
    return identity | {name: environment[x] for name, x in optional.items() if x in environment}


def machine_differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Describe how the hardware and its tuning differ between two results' environments."""
    return differences(of_machine(first), of_machine(second))
