"""The cache folder, and file operations that are safe against concurrent and killed runs."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from samegraph.errors import UsageError, WriteFailure
from samegraph.files.ownership import MARK, is_own, make_own

_LOG_LIFETIME_SECONDS = 14 * 24 * 3600
_ENVIRONMENTS = "SAMEGRAPH_ENVIRONMENTS"


def expanded(typed: str) -> Path:
    """Expand `~` in a path. Unlike `Path.expanduser`, it leaves an unknown `~name` as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


def cache_root() -> Path:
    """The cache folder: `SAMEGRAPH_CACHE`, or else `samegraph` in the user's cache."""
    if chosen := os.environ.get("SAMEGRAPH_CACHE"):
        return expanded(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samegraph"


def environments_root() -> Path:
    """The folder of the frameworks' environments.

    It may be outside the cache, and read-only, as in a container image.
    """
    chosen = os.environ.get(_ENVIRONMENTS)
    return expanded(chosen).absolute() if chosen else cache_root() / "environments"


def cache_folder(name: str) -> Path:
    """Create a subfolder of the cache if it is missing, and return it."""
    is_apart = name == "environments" and bool(os.environ.get(_ENVIRONMENTS))
    folder = environments_root() if is_apart else cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        variable = _ENVIRONMENTS if is_apart else "SAMEGRAPH_CACHE"
        advice = f"set {variable} to a writable folder"
        raise UsageError(f"cannot make {folder} ({error.strerror}); {advice}") from error
    return folder


def fingerprint(*parts: object) -> str:
    """A short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock, which the kernel releases however its holder ends."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` unless an error is raised."""
    path = path.resolve()
    draft = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except WriteFailure:
        raise
    except OSError as error:
        raise WriteFailure(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Delete temporary files that a killed `replacing` left. The caller holds the folder's lock."""
    for file in folder.iterdir():
        if re.fullmatch(r"\.[0-9a-f]{12}\.partial", file.name):
            file.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that it has either its old or its new content, even after a crash."""
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_file_digest(path: Path) -> str:
    """The `file_digest`, which is computed again only if the file's size or times have changed."""
    status = path.stat()
    return _digest_at(path.resolve(), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _digest_at(path: Path, state: object) -> str:
    """Hash a file. `state` only keys the cache."""
    return file_digest(path)


def seal(path: Path) -> None:
    """Record a finished file's hash, so that damage to it is noticed."""
    write_atomically(Path(f"{path}.sha256"), file_digest(path))


def is_sealed(path: Path) -> bool:
    """Whether the file exists, and still has the hash that `seal` recorded."""
    try:
        return Path(f"{path}.sha256").read_bytes() == file_digest(path).encode()
    except FileNotFoundError:
        return False


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder for one run, after deleting the folders that killed runs left."""
    parent = cache_folder("scratch")
    with locked(parent / "sweep.lock"):
        # A live run holds a lock on the file `MARK` in its folder, so delete each folder whose lock
        # is free.
        for claim in parent.glob(f"*/{MARK}"):
            with suppress(OSError), claim.open() as other:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(claim.parent)
        folder = Path(tempfile.mkdtemp(dir=parent))
        own_claim = (folder / MARK).open("w")
        fcntl.flock(own_claim, fcntl.LOCK_EX)
    with own_claim:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def new_log_folder() -> Path:
    """Create a folder for one run's logs, after deleting the log folders of old runs."""
    parent = cache_folder("logs")
    for old in parent.iterdir():
        with suppress(OSError):
            if is_own(old) and time.time() - old.stat().st_mtime > _LOG_LIFETIME_SECONDS:
                shutil.rmtree(old)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    make_own(folder)
    return folder
