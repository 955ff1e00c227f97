"""Writes a folder that appears whole or not at all, and never replaces a file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samegraph.errors import UsageError, WriteFailure
from samegraph.files.cache import expanded


def new_folder_path(flag: str, typed: str) -> Path:
    """Resolve a flag's path. Raises `UsageError` unless `new_folder` can write there."""
    try:
        path = expanded(typed).resolve()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{flag}: {path} exists, and is not a folder")
        if path.exists() and any(path.iterdir()):
            raise UsageError(f"{flag}: {path} is not empty; name a new folder")
        # The folder is replaced by renaming another, which these two do not survive.
        if path == Path.cwd() or path.is_mount():
            raise UsageError(f"{flag}: {path} is in use; name a new folder inside it")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UsageError(f"{flag}: {path.parent} is not a writable folder")
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{flag}: cannot use {typed}: {error}") from error
    return path


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder, which is renamed to `path` unless an error is raised."""
    draft = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        draft.mkdir()
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.rename(path)  # it fails if a file has appeared in `path` meanwhile
    except OSError as error:
        raise WriteFailure(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
