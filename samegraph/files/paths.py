"""Checks on the files and folders that a run will write."""

import os
from collections.abc import Iterable
from pathlib import Path

from samegraph.errors import UsageError
from samegraph.files.cache import expanded


def check_replaceable(path: Path, read: Iterable[Path]) -> None:
    """Raise `UsageError` if an output file is read-only, or is one of the run's inputs, `read`."""
    if not path.exists():
        return
    for other in read:
        if os.path.isfile(other) and path.samefile(other):  # noqa: PTH113 (for overlong names)
            raise UsageError(f"{path} is one of the files to read")
    # Test the write bits too, since `os.access` lets root write to any file.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UsageError(f"{path} is read-only")


def output_folder(flag: str, typed: str | None) -> Path | None:
    """The absolute path of the folder that the user `typed` for a flag, or None if there is none.

    Raises `UsageError` unless the folder is writable or can be made.
    """
    if typed is None:
        return None
    path = expanded(typed).absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{flag}: {nearest} is not a writable folder")
    return path
