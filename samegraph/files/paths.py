"""Checks on the files and folders that a run will write."""

import os
from collections.abc import Iterable
from pathlib import Path

from samegraph.errors import UsageError
from samegraph.files.cache import expanded


def check_replaceable(path: Path, read: Iterable[Path]) -> None:
    """Refuse a file that is read-only, or that the run reads."""
    if not path.exists():
        return
    for other in read:
        if os.path.isfile(other) and path.samefile(other):  # noqa: PTH113 (for overlong names)
            raise UsageError(f"{path} is one of the files to read")
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UsageError(f"{path} is read-only")


def output_folder(flag: str, typed: str | None) -> Path | None:
    """Resolve a flag's folder. Raises `UsageError` unless it is writable or can be made."""
    if typed is None:
        return None
    path = expanded(typed).absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{flag}: {nearest} is not a writable folder")
    return path
